//! Cases for top-k. The values and their columns must be exactly the reference's.

use super::check::{Loaded, expect, plain_batch};
use super::{Case, Check};
use crate::random::Random;
use crate::{Backend, Limits, OpKind, Program, Reference, Rows, TopK};

/// A sum in f32 over a whole vocabulary, with a device's own `exp`.
const SUM_ERROR: f32 = 3e-5;

pub fn cases() -> Vec<Case> {
    let shapes = [
        (1, 1),
        (100, 100),
        (320, 128),
        (4099, 1),
        (9001, 128),
        (16_385, 128),
        (151_936, 128),
        (262_208, 40),
    ];
    Vec::from_iter(shapes.map(|(width, count)| {
        let name = format!("width={width},count={count}");
        Case::new(OpKind::TopK, name, move |backend| check(backend, width, count))
            .essential_if(width < 20_000)
    }))
}

/// Rows that are hard for a kernel that guesses a threshold from groups of columns.
fn rows(width: usize) -> Vec<Vec<f32>> {
    let normal = Random::new(width as u64).normal(width, 3.0);
    let changed = |change: &dyn Fn(usize, f32) -> f32| {
        Vec::from_iter(normal.iter().enumerate().map(|(column, &value)| change(column, value)))
    };
    let with_one =
        |odd: f32| changed(&|column, value| if column == width / 2 { odd } else { value });
    vec![
        normal.clone(),
        vec![-2.5; width],
        changed(&|_, value| value.round() + 0.5),
        changed(&|column, _| column as f32 / 64.0),
        changed(&|_, value| 1e4 * value),
        // All the high values lie in the columns of a few threads.
        changed(&|column, value| if column % 256 < 100 { value + 40.0 } else { value }),
        // The same, and the highest comes last, when a list of candidates is full already.
        changed(&|column, _| if column % 256 < 100 { 40.0 + column as f32 / 1e3 } else { 0.0 }),
        with_one(f32::NAN),
        with_one(f32::INFINITY),
        with_one(f32::NEG_INFINITY),
    ]
}

fn check(backend: &dyn Backend, width: usize, count: usize) -> Check {
    let rows = rows(width);
    let output_width = TopK::output_width(count);
    let mut program = Program::new(Limits::new(16, rows.len() + 1));
    let input = program.add_buffer(Rows::Outputs, width)?;
    let output = program.add_buffer(Rows::Outputs, output_width)?;
    program.push(TopK::new(input, count, output))?;
    let batch = plain_batch(&[0; 16], rows.len())?;
    let results = |backend: &dyn Backend| {
        let mut loaded = Loaded::new(backend, &program)?;
        loaded.write(input, &rows.concat())?;
        loaded.run(&batch)?;
        loaded.rows(output, &batch)
    };
    let found = results(backend)?;
    let expected = results(&Reference::default())?;

    let pairs = found.chunks(output_width).zip(expected.chunks(output_width));
    for (row, (found, expected)) in pairs.enumerate() {
        let [sum, expected_sum] = [found, expected].map(|row| row[2 * count]);
        expect((sum - expected_sum).abs() <= SUM_ERROR * expected_sum, || {
            format!("row {row} has the sum {sum}, not {expected_sum}")
        })?;
        expect(sum == 0.0 || found[..2 * count] == expected[..2 * count], || {
            format!("row {row} has other values or columns")
        })?;
    }
    Ok(())
}
