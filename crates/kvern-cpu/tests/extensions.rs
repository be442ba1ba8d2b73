//! An extension's products are those of the instruction set that it extends, bit for bit. A token
//! alone does not use the extension, so otherwise its logits would depend on its company.

use kvern_cpu::{CpuBackend, Level};
use kvern_formats::{Matrix, WeightType};
use kvern_ops::{Backend, Batch, Limits, Program, Project, Rows, Span};

const ROWS: usize = 40;
const COLS: usize = 768;

/// Random bytes in which no f16 scale can be large, wherever a type keeps it.
fn random_matrix(ty: WeightType, random: &mut fastrand::Rng) -> Matrix {
    let bytes = ROWS * ty.row_bytes(COLS).unwrap();
    let pairs = (0..bytes / 2).flat_map(|_| [random.u8(..), random.u8(4..12)]);
    Matrix::new(ty, ROWS, COLS, Vec::from_iter(pairs).into()).unwrap()
}

/// The bits of `matrix · input`, for `[tokens, COLS]` of input.
fn product(backend: &CpuBackend, matrix: &Matrix, input: &[f32]) -> Vec<u32> {
    let tokens = input.len() / COLS;
    let mut program = Program::new(Limits::new(tokens, 1));
    let [from, to] = [COLS, ROWS].map(|width| program.add_buffer(Rows::Tokens, width).unwrap());
    program.push(Project::new(from, [(matrix.clone(), to)])).unwrap();
    let mut batch = Batch::default();
    batch.push(Span::new(&vec![0; tokens], 0, 0, &[0])).unwrap();

    let mut executor = backend.load(&program).unwrap();
    executor.write(from, bytemuck::cast_slice(input)).unwrap();
    executor.run(&batch, 0..1).unwrap();
    let mut bits = vec![0; tokens * ROWS];
    executor.read(to, bytemuck::cast_slice_mut(&mut bits)).unwrap();
    bits
}

#[test]
fn a_token_has_the_same_products_alone_and_among_others() {
    use WeightType::*;
    let mut random = fastrand::Rng::with_seed(0);
    let input = Vec::from_iter((0..Batch::FEW_TOKENS * COLS).map(|_| random.f32() - 0.4));
    for level in Level::available() {
        println!("comparing on {}", level.name());
        let backend = CpuBackend::with_level(level, 1).unwrap();
        // One type for each kind of codes.
        for ty in [Q4K, Q5K, Q6K, Q8_0, Iq2S] {
            let matrix = random_matrix(ty, &mut random);
            let alone = input.chunks(COLS).flat_map(|token| product(&backend, &matrix, token));
            let alone = Vec::from_iter(alone);
            assert!(alone.iter().all(|&bits| f32::from_bits(bits).is_normal()));
            // Between them, these take every size of block.
            for tokens in [2, 3, 4, 7, Batch::FEW_TOKENS] {
                let together = product(&backend, &matrix, &input[..tokens * COLS]);
                assert!(together == alone[..tokens * ROWS], "{ty}, {tokens} on {}", level.name());
            }
        }
    }
}
