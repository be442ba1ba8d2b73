//! A small random transformer layer, as the engine would build it.

use kvern_formats::{
    CacheLayout, CacheType, DenseType, Matrix, Norm, PAGE_TOKENS, Rope, RopePairing, WeightType,
    to_f16,
};
use kvern_ops::{
    Append, Attend, Attention, Batch, BufferId, Embed, Executor, GatedProject, Limits, Op, Program,
    Project, Result, Rows, Span,
};

const WIDTH: usize = 256;
const HEAD_SIZE: usize = 64;
const KV_HEADS: usize = 2;
const VOCABULARY: usize = 64;
/// The index of the op that appends to the cache.
pub const APPEND: usize = 2;

/// Finite weights of any type, whose products are a little smaller than their inputs.
pub fn random_bytes(ty: WeightType, rows: usize, cols: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed((rows * cols) as u64 + u64::from(ty.ggml_id()));
    let mut bytes = vec![0; rows * ty.row_bytes(cols).unwrap()];
    let spread = (cols as f32).sqrt().recip();
    if let Some(dense) = ty.dense() {
        let values: Vec<_> = (0..rows * cols).map(|_| spread * (random.f32() - 0.5)).collect();
        dense.encode(&values, &mut bytes);
        return bytes;
    }
    random.fill(&mut bytes);
    for block in bytes.chunks_mut(ty.block_bytes()) {
        // The types whose scales are not plain f16 numbers.
        match ty {
            WeightType::Mxfp4 => block[0] = 120 + block[0] % 3,
            WeightType::Nvfp4 => block[..4].iter_mut().for_each(|scale| *scale %= 24),
            WeightType::Iq1M => block[55] = block[55] % 16 + 0x20,
            _ => {}
        }
    }
    // Where a block's f16 numbers lie, and what centres its codes.
    let (offset, numbers): (_, &[f32]) = match ty {
        WeightType::Q8_0 => (0, &[0.01]),
        WeightType::Q4_1 | WeightType::Q5_1 => (0, &[0.1, -1.0]),
        WeightType::Q4K | WeightType::Q5K => (0, &[0.002, 0.02]),
        WeightType::Q2K => (80, &[0.05, 0.07]),
        WeightType::Q3K => (108, &[0.02]),
        WeightType::Iq4Nl => (0, &[0.01]),
        WeightType::Iq4Xs => (0, &[0.0005]),
        WeightType::Q6K => (208, &[0.0005]),
        WeightType::Mxfp4 | WeightType::Nvfp4 | WeightType::Iq1M => (0, &[]),
        _ => (0, &[0.1]),
    };
    let numbers: Vec<_> = numbers.iter().map(|number| to_f16(number * spread).to_f32()).collect();
    for block in bytes.chunks_mut(ty.block_bytes()) {
        DenseType::F16.encode(&numbers, &mut block[offset..]);
    }
    bytes
}

pub fn matrix(ty: WeightType, rows: usize, cols: usize) -> Result<Matrix> {
    Ok(Matrix::new(ty, rows, cols, random_bytes(ty, rows, cols).into())?)
}

/// The program, and its logits for each token.
pub fn layer(cache_type: CacheType) -> Result<(Program, BufferId)> {
    use WeightType::{Q4K, Q6K, Q8_0};
    let mut program = Program::new(Limits::new(PAGE_TOKENS, 1));
    let kv_width = KV_HEADS * HEAD_SIZE;
    let widths = [WIDTH, WIDTH, kv_width, kv_width, WIDTH, 2 * WIDTH, VOCABULARY];
    let [stream, query, key, value, mixed, hidden, logits] =
        widths.map(|width| program.add_buffer(Rows::Tokens, width).unwrap());
    let cache = program.add_cache(CacheLayout::new(cache_type, cache_type, KV_HEADS, HEAD_SIZE)?);
    let attention = Attention::new([query, key, value], cache, WIDTH / HEAD_SIZE);
    let frequencies = (0..HEAD_SIZE / 2).map(|pair| 0.8f64.powi(pair as i32)).collect();
    let norm = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        Some(Norm::new((0..WIDTH).map(|_| 0.5 + random.f32()).collect::<Vec<_>>(), 1e-5))
    };
    let project = |input, norm, targets: Vec<_>, accumulate| {
        let op = Project::new(input, targets).with_norm(norm);
        Op::from(if accumulate { op.accumulating() } else { op })
    };
    let inner = vec![
        (matrix(Q8_0, WIDTH, WIDTH)?, query),
        (matrix(Q8_0, kv_width, WIDTH)?, key),
        (matrix(Q6K, kv_width, WIDTH)?, value),
    ];
    let (gate, up) = (matrix(Q4K, 2 * WIDTH, WIDTH)?, matrix(Q8_0, 2 * WIDTH, WIDTH)?);
    let ops = [
        Embed::new(matrix(Q8_0, VOCABULARY, WIDTH)?, stream).into(),
        project(stream, norm(1), inner, false),
        Append::new(attention.clone(), Rope::new(RopePairing::Adjacent, frequencies)).into(),
        Attend::new(attention, 0.125, mixed).into(),
        project(mixed, None, vec![(matrix(Q8_0, WIDTH, WIDTH)?, stream)], true),
        GatedProject::new(stream, gate, up, hidden).with_norm(norm(2)).into(),
        project(hidden, None, vec![(matrix(Q8_0, WIDTH, 2 * WIDTH)?, stream)], true),
        project(stream, norm(3), vec![(matrix(Q8_0, VOCABULARY, WIDTH)?, logits)], false),
    ];
    ops.into_iter().try_for_each(|op| program.push(op))?;
    Ok((program, logits))
}

/// `count` tokens of one sequence, whose pages are in order.
pub fn batch(position: usize, count: usize) -> Result<Batch> {
    let tokens: Vec<_> =
        (position..position + count).map(|i| (7 * i % VOCABULARY) as u32).collect();
    let pages: Vec<_> = (0..(position + count).div_ceil(PAGE_TOKENS) as u32).collect();
    let mut batch = Batch::default();
    batch.push(Span::new(&tokens, position, 0, &pages))?;
    Ok(batch)
}

pub fn read(executor: &mut dyn Executor, buffer: BufferId, count: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; count];
    executor.read(buffer, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

pub fn read_logits(
    executor: &mut dyn Executor,
    logits: BufferId,
    tokens: usize,
) -> Result<Vec<f32>> {
    read(executor, logits, tokens * VOCABULARY)
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], bound: f32) {
    let error: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    let relative = (error / expected.iter().map(|e| e * e).sum::<f32>()).sqrt();
    assert!(relative <= bound, "the relative error is {relative:e}, and the bound {bound:e}");
}
