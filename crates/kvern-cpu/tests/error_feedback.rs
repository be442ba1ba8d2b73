//! The conformance cases leave error feedback to each encoder. This one must have it.

use kvern_cpu::{CpuBackend, Level};
use kvern_formats::{CacheLayout, CacheType, PAGE_TOKENS, Rope, RopePairing, Side, to_f16};
use kvern_ops::{
    Attention, Backend, Batch, Capacity, Limits, Op, Program, Reference, Region, Rows, Span,
};

const SIZE: usize = 64;
/// Queries read only these dimensions, which RoPE barely turns.
const READ: [usize; 8] = [28, 29, 30, 31, 60, 61, 62, 63];

fn layout() -> CacheLayout {
    CacheLayout::new(CacheType::Kv4, CacheType::Kv4, 1, SIZE).unwrap()
}

/// Seals a sequence's second page. Returns it, and its keys after RoPE.
fn seal(backend: &dyn Backend) -> (Vec<u8>, Vec<f32>) {
    let mut program = Program::new(Limits::new(PAGE_TOKENS, 1));
    let operands = [(); 3].map(|()| program.add_buffer(Rows::Tokens, SIZE).unwrap());
    let cache = program.add_cache(layout());
    let rope = Rope::new(
        RopePairing::Halves,
        (0..32).map(|i| 1e6f64.powf(-f64::from(i) / 32.0)).collect(),
    );
    program.push(Op::Append { attention: Attention::new(operands, cache, 1), rope }).unwrap();

    let mut random = fastrand::Rng::with_seed(0);
    let mut keys: Vec<f32> = (0..PAGE_TOKENS * SIZE).map(|_| random.f32() - 0.5).collect();
    let queries: Vec<f32> = (0..keys.len())
        .map(|i| if READ.contains(&(i % SIZE)) { random.f32() - 0.5 } else { 0.0 })
        .collect();
    let mut executor = backend.load(&program).unwrap();
    executor.reserve(Capacity::new(2, 1)).unwrap();
    executor.write(operands[0], bytemuck::cast_slice(&queries)).unwrap();
    executor.write(operands[1], bytemuck::cast_slice(&keys)).unwrap();
    let mut batch = Batch::default();
    batch.push(Span::new(&[0; PAGE_TOKENS], PAGE_TOKENS, 0, &[1, 0])).unwrap();
    executor.run(&batch, 0..1).unwrap();

    let mut page = vec![0; layout().page(Side::Key).page_bytes()];
    executor.read_cache(cache, Region::Keys, 0, &mut page).unwrap();
    executor.read(operands[1], bytemuck::cast_slice_mut(&mut keys)).unwrap();
    (page, keys.into_iter().map(|key| to_f16(key).to_f32()).collect())
}

/// The squared error in the dimensions that queries read.
fn error_that_matters(page: &[u8], keys: &[f32]) -> f32 {
    let row_error = |(row, key): (usize, &[f32])| {
        let mut stored = [0.0; SIZE];
        layout().page(Side::Key).read_row(page, row, &mut stored);
        READ.iter().map(|&d| (stored[d] - key[d]).powi(2)).sum::<f32>()
    };
    keys.chunks(SIZE).enumerate().map(row_error).sum()
}

#[test]
fn keys_are_rounded_as_the_reference_rounds_them_and_better_than_without_feedback() {
    let (expected, keys) = seal(&Reference::default());
    let mut plain = vec![0; expected.len()];
    layout().page(Side::Key).seal(&mut plain, 0, &keys, 0, None);
    let (with, without) = (error_that_matters(&expected, &keys), error_that_matters(&plain, &keys));
    assert!(with < without / 2.0, "{with} against {without}");

    for level in Level::available() {
        let (page, _) = seal(&CpuBackend::with_level(level, 2).unwrap());
        // One value that rounds the other way changes the rest of its row.
        let differing = page.iter().zip(&expected).filter(|(a, b)| a != b).count();
        assert!(differing < page.len() / 25, "{}: {differing} bytes differ", level.name());
        assert!(error_that_matters(&page, &keys) < 1.03 * with, "{}", level.name());
    }
}
