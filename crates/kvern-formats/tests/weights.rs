//! The weight types against another implementation, and the checks on a matrix's shape.

use kvern_formats::{Matrix, WeightType};
use safetensors::SafeTensors;

fn known_blocks() -> Vec<u8> {
    std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/weight-blocks.safetensors"))
        .unwrap()
}

#[test]
fn quantised_blocks_decode_as_llama_cpp_decodes_them() {
    let file = known_blocks();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    for ty in WeightType::ALL.iter().filter(|ty| ty.dense().is_none()) {
        let tensor = |suffix: &str| tensors.tensor(&format!("{ty}.{suffix}")).unwrap().data();
        let expected: Vec<f32> =
            tensor("decoded").chunks(4).map(bytemuck::pod_read_unaligned).collect();
        let mut decoded = vec![f32::NAN; expected.len()];
        ty.decode(tensor("encoded"), &mut decoded);
        assert!(!expected.is_empty());
        assert_eq!(decoded, expected, "{ty}");
    }
}

#[test]
fn a_matrix_must_be_whole_rows_of_whole_blocks() {
    let error = |rows, cols, bytes| {
        Matrix::new(WeightType::Q4_0, rows, cols, vec![0; bytes].into()).unwrap_err().to_string()
    };
    assert_eq!(error(2, 48, 54), "a row of 48 values is not whole Q4_0 blocks of 32");
    assert_eq!(error(2, 32, 35), "35 bytes are not a 2 x 32 Q4_0 matrix");
    assert_eq!(error(0, 32, 0), "0 bytes are not a 0 x 32 Q4_0 matrix");
    assert!(error(usize::MAX, 32, 18).starts_with("18 bytes are not"));
}

#[test]
fn every_entry_of_each_grid_is_the_gguf_packages() {
    let file = known_blocks();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let names = tensors.names().into_iter().filter_map(|name| name.strip_suffix(".grid"));
    assert_eq!(names.clone().count(), 6);
    for name in names {
        let grid = WeightType::ALL.iter().find(|ty| ty.name() == name).unwrap().grid().unwrap();
        let expected = tensors.tensor(&format!("{name}.grid")).unwrap();
        assert_eq!(grid.width, expected.shape()[1], "{name}");
        assert_eq!(bytemuck::cast_slice::<i8, u8>(grid.values), expected.data(), "{name}");
    }
}

#[test]
fn only_nvfp4_takes_a_second_scale_and_its_slices_keep_it() {
    let matrix = |ty: WeightType| {
        Matrix::new(ty, 2, 64, vec![0; 2 * ty.row_bytes(64).unwrap()].into()).unwrap()
    };
    assert_eq!(matrix(WeightType::Nvfp4).scale(), 1.0);
    let scaled = matrix(WeightType::Nvfp4).with_scale(0.25).unwrap();
    assert_eq!(scaled.slice(1..2).unwrap().scale(), 0.25);

    let error = |ty, scale| matrix(ty).with_scale(scale).unwrap_err().to_string();
    assert_eq!(
        error(WeightType::Mxfp4, 0.25),
        "only NVFP4 has a scale for a whole matrix, not MXFP4"
    );
    assert_eq!(error(WeightType::Nvfp4, f32::NAN), "a matrix cannot have a scale of NaN");
}
