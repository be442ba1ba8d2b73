//! Whole layers, where kernels do part of the next op's work and caches grow and are shared.

use kvern_formats::{CacheType, PAGE_TOKENS};
use kvern_ops::{Backend, BufferId, CacheId, Capacity, Reference, Result};

use crate::model::{APPEND, assert_close, batch, layer, read, read_logits};
use crate::{announce, on_each_backend};

/// Positions and counts: a matmul, then matvecs up to a page's seal and past it.
const STEPS: [(usize, usize); 5] = [(0, 124), (124, 3), (127, 1), (128, 1), (129, 1)];

/// Five products in a row each round their activations to 8 bits, which costs each about 0.6%.
const LAYER_ERROR: f32 = 0.03;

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
                assert_close(&read(&mut **reader, mixed, values)?, &expected, 1e-4);
            }
            assert_eq!(gpu.memory().cache, program.caches()[0].shape.bytes(Capacity::new(2, 1)));
        }
        Ok(())
    })
}
