//! The weight types against another implementation, and the checks on a matrix's shape.

use kvern_formats::{Matrix, WeightType};
use safetensors::SafeTensors;

#[test]
fn quantised_blocks_decode_as_gguf_py_decodes_them() {
    let file = std::fs::read(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../testdata/weight-blocks.safetensors"
    ))
    .unwrap();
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
