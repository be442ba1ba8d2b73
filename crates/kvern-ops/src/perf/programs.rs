//! The programs that the cases time, loaded and filled with data.

use kvern_formats::{
    Activation, CacheLayout, CacheType, Matrix, PAGE_TOKENS, Rope, RopePairing, WeightType,
};

use crate::random::Random;
use crate::{
    Append, Attend, Attention, Backend, Batch, BufferId, CacheId, CacheShape, Capacity, Executor,
    GatedDeltaNet, GatedLinearAttn, GatedProject, Limits, Op, OpKind, Program, Project, Region,
    Result, Rows, Span,
};

const WIDTH: usize = 4096;
const HIDDEN: usize = 14336;
pub(super) const HEADS: usize = 32;
const KV_HEADS: usize = 8;
pub(super) const HEAD_SIZE: usize = 128;
const KV_WIDTH: usize = KV_HEADS * HEAD_SIZE;
pub(super) const PREFILL: usize = 512;
/// Several times the last-level cache of any current CPU or GPU.
const COLD_BYTES: usize = 384 << 20;
const MOST_COPIES: usize = 256;

/// A loaded program whose last `copies` ops each do the case's work on their own data.
pub(super) struct Prepared {
    pub executor: Box<dyn Executor>,
    pub batch: Batch,
    pub first_op: usize,
    pub copies: usize,
    pub bytes: usize,
}

fn copies_of(bytes: usize) -> usize {
    COLD_BYTES.div_ceil(bytes).clamp(2, MOST_COPIES)
}

/// Loads a program, with random values in its first `inputs` buffers.
fn load(backend: &dyn Backend, program: &Program, inputs: usize) -> Result<Box<dyn Executor>> {
    program.ops().iter().try_for_each(|op| backend.supports(program, op))?;
    let mut executor = backend.load(program)?;
    for (index, spec) in program.buffers().iter().enumerate().take(inputs) {
        executor.write(
            BufferId(index),
            bytemuck::cast_slice(&Random::new(index as u64).normal(spec.bytes / 4, 1.0)),
        )?;
    }
    Ok(executor)
}

/// One sequence of `tokens` from `position`, on consecutive pages.
fn batch_at(position: usize, tokens: usize) -> Result<Batch> {
    let pages: Vec<u32> = (0..(position + tokens).div_ceil(PAGE_TOKENS) as u32).collect();
    let mut batch = Batch::default();
    batch.push(Span::new(&vec![0; tokens], position, 0, &pages))?;
    Ok(batch)
}

pub(super) fn product(
    backend: &dyn Backend,
    ty: WeightType,
    tokens: usize,
    gated: bool,
) -> Result<Prepared> {
    let (rows, cols) = if gated { (HIDDEN, WIDTH) } else { (WIDTH, HIDDEN) };
    let some_rows = Random::new(0).weights(ty, 64, cols);
    let matrix = || Matrix::new(ty, rows, cols, some_rows.repeat(rows / 64).into());
    let bytes = some_rows.len() * rows / 64 * if gated { 2 } else { 1 };
    let mut program = Program::new(Limits::new(tokens, 1));
    let (input, output) =
        (program.add_buffer(Rows::Tokens, cols)?, program.add_buffer(Rows::Tokens, rows)?);
    for _ in 0..copies_of(bytes) {
        if gated {
            program.push(GatedProject::new(input, matrix()?, matrix()?, output))?;
        } else {
            program.push(Project::new(input, [(matrix()?, output)]))?;
        }
    }
    Ok(Prepared {
        executor: load(backend, &program, 1)?,
        batch: batch_at(0, tokens)?,
        first_op: 0,
        copies: copies_of(bytes),
        bytes,
    })
}

/// `copies` caches: an append to each, then attention over each.
fn attention_program(layout: CacheLayout, copies: usize) -> Result<Program> {
    let mut program = Program::new(Limits::new(PREFILL, 1));
    let mut buffer = |width| program.add_buffer(Rows::Tokens, width);
    let (operands, output) =
        ([buffer(WIDTH)?, buffer(KV_WIDTH)?, buffer(KV_WIDTH)?], buffer(WIDTH)?);
    let layers: Vec<_> =
        (0..copies).map(|_| Attention::new(operands, program.add_cache(layout), HEADS)).collect();
    let frequencies = (0..HEAD_SIZE / 2).map(|i| 5e5f64.powf(-2.0 * i as f64 / HEAD_SIZE as f64));
    let rope = Rope::new(RopePairing::Adjacent, frequencies.collect());
    for attention in layers.clone() {
        program.push(Append::new(attention, rope.clone()))?;
    }
    for attention in layers {
        program.push(Attend::new(attention, (HEAD_SIZE as f32).sqrt().recip(), output))?;
    }
    Ok(program)
}

pub(super) fn append(backend: &dyn Backend, ty: CacheType) -> Result<Prepared> {
    let layout = CacheLayout::new(ty, ty, KV_HEADS, HEAD_SIZE)?;
    let pages = PREFILL / PAGE_TOKENS;
    let bytes = layout.bytes(pages, 0) as usize + PREFILL * 2 * KV_WIDTH * 4;
    let copies = copies_of(bytes);
    let mut executor = load(backend, &attention_program(layout, copies)?, 3)?;
    executor.reserve(Capacity::new(pages, 1))?;
    Ok(Prepared { executor, batch: batch_at(0, PREFILL)?, first_op: 0, copies, bytes })
}

/// Attention of the last `tokens` of `depth` positions, over pages that the backend encoded.
pub(super) fn attend(
    backend: &dyn Backend,
    ty: CacheType,
    tokens: usize,
    depth: usize,
) -> Result<Prepared> {
    let layout = CacheLayout::new(ty, ty, KV_HEADS, HEAD_SIZE)?;
    let capacity = Capacity::new(depth / PAGE_TOKENS, 1);
    let bytes = layout.bytes(capacity.pages, 0) as usize;
    let copies = copies_of(bytes);
    let mut executor = load(backend, &attention_program(layout, copies)?, 3)?;
    executor.reserve(capacity)?;
    executor.run(&batch_at(0, PREFILL - 1)?, 0..1)?;
    for region in Region::ALL {
        let shape = CacheShape::Full(layout);
        let mut sample = vec![0; region.bytes(&shape, Capacity::new(2, 1))];
        executor.read_cache(CacheId(0), region, 0, &mut sample)?;
        let contents = sample.repeat(region.bytes(&shape, capacity) / sample.len().max(1));
        (0..copies)
            .try_for_each(|cache| executor.write_cache(CacheId(cache), region, 0, &contents))?;
    }
    Ok(Prepared {
        executor,
        batch: batch_at(depth - tokens, tokens)?,
        first_op: copies,
        copies,
        bytes,
    })
}

/// Both directions start from real rows, so one op first encodes the source of each timed one.
pub(super) fn copy(backend: &dyn Backend, from: CacheType, to: CacheType) -> Result<Prepared> {
    let (rows, width) = (Rows::Fixed(8192), 256);
    let mut program = Program::new(Limits::new(1, 1));
    let input = program.add_buffer(rows, width)?;
    let copies = copies_of(program.buffer(input)?.bytes);
    let mut pairs = Vec::new();
    for _ in 0..copies {
        let (source, target) = (
            program.add_typed_buffer(rows, width, from)?,
            program.add_typed_buffer(rows, width, to)?,
        );
        program.push(Op::Cpy { source: input, target: source, qjl: false })?;
        pairs.push((source, target));
    }
    let bytes = program.buffer(pairs[0].0)?.bytes + program.buffer(pairs[0].1)?.bytes;
    for (source, target) in pairs {
        program.push(Op::Cpy { source, target, qjl: false })?;
    }
    let (mut executor, batch) = (load(backend, &program, 1)?, Batch::default());
    executor.run(&batch, 0..copies)?;
    Ok(Prepared { executor, batch, first_op: copies, copies, bytes })
}

/// One sequence through a state of its own in each copy.
pub(super) fn recur(backend: &dyn Backend, op: OpKind, tokens: usize) -> Result<Prepared> {
    let is_linear = op == OpKind::GatedLinearAttn;
    let widths: &[usize] = if is_linear { &[WIDTH; 5] } else { &[3 * WIDTH, HEADS, HEADS, WIDTH] };
    let bytes = 4 * (tokens * widths.iter().sum::<usize>() + 2 * WIDTH * HEAD_SIZE);
    let mut program = Program::new(Limits::new(tokens, 1));
    let buffers = widths.iter().map(|&width| program.add_buffer(Rows::Tokens, width));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    let (copies, shape) = (copies_of(bytes), [HEADS, HEAD_SIZE]);
    for _ in 0..copies {
        let state = program.add_state(WIDTH * HEAD_SIZE);
        match buffers[..] {
            [query, key, value, gate, output] => program.push(GatedLinearAttn::new(
                [query, key, value, gate],
                shape,
                state,
                output,
            ))?,
            _ => {
                let (inputs, rates) = ([buffers[0], buffers[1], buffers[2]], [-0.1; HEADS].into());
                program.push(GatedDeltaNet::new(inputs, rates, shape, state, buffers[3]))?
            }
        }
    }
    let mut executor = load(backend, &program, 3)?;
    if is_linear {
        let mut gates = Random::new(3).normal(tokens * WIDTH, 2.0);
        gates.iter_mut().for_each(|gate| *gate = Activation::Decay.apply(*gate - 2.0));
        executor.write(buffers[3], bytemuck::cast_slice(&gates))?;
    }
    executor.reserve(Capacity::default().with_states(2))?;
    // Both states are written once, so that no timed op meets memory that is not yet mapped.
    for state in [0, 1] {
        let mut batch = Batch::default();
        batch.push(Span::recurrent(&[0], None, state))?;
        executor.run(&batch, 0..copies)?;
    }
    let mut batch = Batch::default();
    batch.push(Span::recurrent(&vec![0; tokens], Some(0), 1))?;
    Ok(Prepared { executor, batch, first_op: 0, copies, bytes })
}
