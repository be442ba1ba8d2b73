//! Cases for several residual streams, and for the norm that measures each apart.

use super::check::{compare, plain_batch};
use super::{Case, Check};
use crate::random::Random;
use crate::{Backend, Limits, Normalize, OpKind, Program, Rows, StreamAction, Streams};

/// Sums in f32, and a device's own `exp` and roots.
const STREAM_ERROR: f64 = 2e-5;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    // A batch of five tokens, of which two give outputs.
    for (count, width, extent, rows) in [(4, 4200, Rows::Tokens, 5), (3, 37, Rows::Outputs, 2)] {
        for action in [StreamAction::Read, StreamAction::Add, StreamAction::Spread] {
            let name = format!("action={action:?},streams={count},width={width}");
            cases.push(Case::new(OpKind::Streams, name, move |backend| {
                let mut random = Random::new(width as u64);
                let mut program = Program::new(Limits::new(7, 3));
                let gates = if action == StreamAction::Add { count } else { count * width };
                let mut inputs = Vec::new();
                for width in [count * width, gates, width] {
                    let values = random.normal(rows * width, 2.0);
                    inputs.push((program.add_buffer(extent, width)?, values));
                }
                // The first stream matches nothing, and the first row's exponentials overflow.
                inputs[0].1[..width].fill(0.0);
                inputs[1].1[..gates].iter_mut().for_each(|gate| *gate *= 1e4);
                program.push(Streams::new(action, [0, 1, 2].map(|index| inputs[index].0)))?;
                compare(backend, &program, &plain_batch(&[0; 5], 2)?, &inputs, STREAM_ERROR)
            }));
        }
        for follows_add in [false, true] {
            let mut name = format!("width={},run={width},runs={count}", count * width);
            name.extend(follows_add.then_some(",after=Add"));
            cases.push(Case::new(OpKind::Norm, name, move |backend| {
                normalize(backend, (extent, rows), [count, width], follows_add)
            }));
        }
    }
    cases
}

/// A backend may run the norm and an add before it as one kernel.
fn normalize(
    backend: &dyn Backend,
    (extent, rows): (Rows, usize),
    [count, width]: [usize; 2],
    follows_add: bool,
) -> Check {
    let mut random = Random::new(width as u64);
    let mut program = Program::new(Limits::new(7, 3));
    let input = program.add_buffer(extent, count * width)?;
    let output = program.add_buffer(extent, count * width)?;
    let runs = (1..=rows * count).flat_map(|run| random.normal(width, run as f32));
    let mut inputs = vec![(input, runs.collect())];
    if follows_add {
        for width in [count, width] {
            inputs.push((program.add_buffer(extent, width)?, random.normal(rows * width, 2.0)));
        }
        program.push(Streams::new(StreamAction::Add, [0, 1, 2].map(|index| inputs[index].0)))?;
    }
    program.push(Normalize::new(input, random.norm(count * width), output).with_runs(count))?;
    compare(backend, &program, &plain_batch(&[0; 5], 2)?, &inputs, STREAM_ERROR)
}
