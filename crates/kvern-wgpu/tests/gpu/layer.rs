//! Whole layers, where kernels do part of the next op's work and caches grow and are shared.

use kvern_formats::{Activation, CacheType, Norm, PAGE_TOKENS, WeightType};
use kvern_ops::{
    Backend, Batch, BufferId, CacheId, Capacity, Elementwise, Embed, Limits, Normalize, Program,
    Project, Reference, Region, Result, Rows, Span,
};

use crate::model::{APPEND, assert_close, batch, layer, matrix, read, read_logits};
use crate::{announce, on_each_backend};

/// Positions and counts: a matmul, then matvecs up to a page's seal and past it.
const STEPS: [(usize, usize); 5] = [(0, 124), (124, 3), (127, 1), (128, 1), (129, 1)];

/// Five products in a row each round their activations to 8 bits, which costs each about 0.6%.
const LAYER_ERROR: f32 = 0.03;

/// Queries, weights and short sums may be rounded to f16.
const ATTENTION_ERROR: f32 = 2e-3;

fn capacity(position: usize, count: usize) -> Capacity {
    Capacity::new((position + count).div_ceil(PAGE_TOKENS), 1)
}

#[test]
fn a_layer_agrees_with_the_reference_whole_or_an_op_at_a_time() -> Result<()> {
    let (program, logits) = layer(CacheType::Q8_0)?;
    let ops = program.ops().len();
    on_each_backend(|backend| {
        let mut executors = [
            backend.load(&program)?,
            backend.load(&program)?,
            Reference::default().load(&program)?,
        ];
        for (position, count) in STEPS {
            let (batch, mut results) = (batch(position, count)?, Vec::new());
            for (executor, step) in executors.iter_mut().zip([ops, 1, ops]) {
                executor.reserve(capacity(position, count))?;
                (0..ops).step_by(step).try_for_each(|op| executor.run(&batch, op..op + step))?;
                results.push(read_logits(&mut **executor, logits, count)?);
            }
            assert_close(&results[0], &results[2], LAYER_ERROR);
            // The same roundings, but for a value that an ulp moves to the next code.
            assert_close(&results[1], &results[0], 2e-3);
        }
        Ok(())
    })
}

#[test]
fn either_device_attends_from_a_host_cache_that_the_other_wrote() -> Result<()> {
    on_each_backend(|backend| {
        if !backend.info().shares_host_memory {
            announce(&format!("SKIPPED on {}, which shares no memory", backend.info().name));
            return Ok(());
        }
        for (cache_type, gpu_writes) in [(CacheType::Kv4, false), (CacheType::Q8_0, true)] {
            let (mut program, _) = layer(cache_type)?;
            program.place_on_host(CacheId(0))?;
            let (mut cpu, mut gpu) =
                (Reference::default().load(&program)?, backend.load(&program)?);
            for (position, count) in STEPS {
                // The CPU goes first, so the GPU must notice that the memory has moved.
                cpu.reserve(capacity(position, count))?;
                gpu.reserve(capacity(position, count))?;
                let (writer, reader) =
                    if gpu_writes { (&mut gpu, &mut cpu) } else { (&mut cpu, &mut gpu) };
                let batch = batch(position, count)?;
                writer.run(&batch, 0..APPEND + 2)?;

                // The reader gets the queries alone: keys and values reach it through the cache.
                let (queries, mixed) = (BufferId(1), BufferId(4));
                let values = count * program.buffer(queries)?.width;
                reader
                    .write(queries, bytemuck::cast_slice(&read(&mut **writer, queries, values)?))?;
                reader.run(&batch, APPEND + 1..APPEND + 2)?;
                let expected = read(&mut **writer, mixed, values)?;
                assert_close(&read(&mut **reader, mixed, values)?, &expected, ATTENTION_ERROR);
            }
            assert_eq!(gpu.memory().cache, program.caches()[0].shape.bytes(Capacity::new(2, 1)));
        }
        Ok(())
    })
}

#[test]
fn norms_and_elementwise_ops_round_a_lone_token_for_the_next_product() -> Result<()> {
    // Not a whole number of workgroups.
    const WIDTH: usize = 480;
    let mut program = Program::new(Limits::new(1, 1));
    let [first, second] = [(); 2].map(|()| program.add_buffer(Rows::Tokens, WIDTH).unwrap());
    let norm = |len| Norm::new((0..len).map(|i| 0.5 + (i % 7) as f32).collect::<Vec<_>>(), 1e-9);
    let weights = matrix(WeightType::Q8_0, WIDTH, WIDTH)?;
    let product = Project::new(second, [(weights.clone(), first)]).with_norm(norm(WIDTH));
    program.push(Embed::new(weights, first))?;
    for run in [WIDTH, 96] {
        program.push(Normalize::new(first, norm(run), second))?;
        program.push(product.clone())?;
    }
    program.push(Elementwise::new(first, Activation::Silu, second))?;
    program.push(product)?;
    let result = |backend: &dyn Backend| {
        let mut executor = backend.load(&program)?;
        executor.run(&batch(3, 1)?, 0..program.ops().len())?;
        read(&mut *executor, first, WIDTH)
    };
    let expected = result(&Reference::default())?;
    on_each_backend(|backend| result(backend).map(|got| assert_close(&got, &expected, LAYER_ERROR)))
}

#[test]
fn more_pages_than_the_scratch_holds_are_sealed_in_one_step() -> Result<()> {
    const SEQUENCES: usize = 3;
    // Twenty tokens and sixty take the same kernels for their products.
    const LAST: usize = PAGE_TOKENS - 20;
    let (program, _) = layer(CacheType::Kv4)?;
    let capacity = Capacity::new(SEQUENCES, SEQUENCES);
    let tokens: Vec<u32> = (0..PAGE_TOKENS as u32 + 2).map(|i| i * i % 61).collect();
    let pages = [0, 1, 2];
    let span = |sequence: usize, positions: std::ops::Range<usize>| {
        let own = &tokens[sequence..][positions.clone()];
        Span::new(own, positions.start, sequence, &pages[sequence..=sequence])
    };
    on_each_backend(|backend| {
        let [alone, together] = [1, SEQUENCES].map(|at_once| -> Result<Vec<u8>> {
            let mut executor = backend.load(&program)?;
            executor.reserve(capacity)?;
            for (positions, at_once) in [(0..LAST, 1), (LAST..PAGE_TOKENS, at_once)] {
                for first in (0..SEQUENCES).step_by(at_once) {
                    let mut batch = Batch::default();
                    (first..first + at_once)
                        .try_for_each(|i| batch.push(span(i, positions.clone())))?;
                    executor.run(&batch, 0..APPEND + 1)?;
                }
            }
            let mut keys = vec![0; Region::Keys.bytes(&program.caches()[0].shape, capacity)];
            executor.read_cache(CacheId(0), Region::Keys, 0, &mut keys).map(|()| keys)
        });
        let alone = alone?;
        assert!(alone.iter().filter(|&&byte| byte != 0).count() > alone.len() / 2);
        assert!(alone == together?, "the pages differ");
        Ok(())
    })
}
