//! Cases for the norm, the elementwise op, and RoPE alone.

use kvern_formats::{Activation, Rope, RopePairing, Temperature};

use super::check::{compare, plain_batch};
use super::{Case, Check};
use crate::random::Random;
use crate::{
    Backend, Batch, Columns, Elementwise, Limits, Normalize, OpKind, Program, Rotate, Rows, Span,
};

/// Sums in f32, and a device's own `exp` and reciprocal square root.
const ROW_ERROR: f64 = 1e-5;

/// A program with buffers of `rows`, of which a batch of five tokens uses five or two.
fn extents() -> [(Rows, usize); 2] {
    [(Rows::Tokens, 5), (Rows::Outputs, 2)]
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    // Gemma's residual stream reaches 10⁵.
    let shapes = [(2560, 2560, 1e5), (100, 100, 1.0), (768, 128, 1e-3), (35, 7, 1.0)];
    for (width, run, deviation) in shapes {
        for (accumulate, extent) in [false, true].into_iter().zip(extents()) {
            let name = format!("width={width},run={run},accumulate={accumulate}");
            cases.push(Case::new(OpKind::Norm, name, move |backend| {
                normalize(backend, extent, [width, run], deviation, accumulate, None)
            }));
        }
    }
    // A backend may run the norm and a scale after it as one kernel.
    for (width, run) in [(4200, 4200), (35, 7)] {
        let name = format!("width={width},run={run},accumulate=true,then=Scale");
        cases.push(Case::new(OpKind::Norm, name, move |backend| {
            normalize(backend, extents()[0], [width, run], 1.0, true, Some(0.3))
        }));
    }

    // The output's width, the input's, and the columns that are read.
    let views = [
        (1100, 1100, None),
        (32, 160, Some(Columns::range(96, 32))),
        (768, 1536, Some(Columns::runs(256, 256, 512))),
        (42, 14, Some(Columns::runs(0, 7, 7).repeated(3))),
    ];
    let each_activation = Activation::ALL.iter().enumerate().map(|(i, &one)| (one, i, i));
    let each_view = (0..views.len()).map(|view| (Activation::Identity, view, 3 - view));
    for (activation, view, operands) in each_activation.chain(each_view) {
        let (width, input_width, columns) = views[view % views.len()];
        let operands = [operands & 1 != 0, operands & 2 != 0];
        let name = format!(
            "activation={activation:?},width={width},input_width={input_width},factor={},addend={}",
            operands[0], operands[1]
        );
        let extent = extents()[view % 2];
        cases.push(Case::new(OpKind::Elementwise, name, move |backend| {
            elementwise(backend, extent, [width, input_width], columns, activation, operands)
        }));
    }

    for (head_size, pairs, pairing, period) in [
        (512, 256, RopePairing::Halves, None),
        (80, 10, RopePairing::Adjacent, Some(100)),
        (128, 0, RopePairing::Halves, Some(16_384)),
    ] {
        let mut name = format!("head_size={head_size},pairs={pairs},pairing={pairing:?}");
        name.extend(period.map(|period| format!(",period={period}")));
        cases.push(Case::new(OpKind::Rope, name, move |backend| {
            let frequencies = (0..pairs).map(|pair| 0.9f64.powi(pair)).collect();
            let temperature = period.map(|period| Temperature::new(0.1, period));
            rotate(backend, head_size, Rope::new(pairing, frequencies), temperature)
        }));
    }
    cases
}

/// Of two sequences, one passes the end of a period, and the other starts a page far beyond.
fn rotate(
    backend: &dyn Backend,
    head_size: usize,
    rope: Rope,
    temperature: Option<Temperature>,
) -> Check {
    let width = 3 * head_size;
    let mut program = Program::new(Limits::new(9, 1));
    let input = program.add_buffer(Rows::Tokens, width)?;
    let output = program.add_buffer(Rows::Tokens, width)?;
    program.push(Rotate::new(input, head_size, rope, output).with_temperature(temperature))?;
    let pages = Vec::from_iter(0..1026);
    let mut batch = Batch::default();
    batch.push(Span::new(&[0; 5], 98, 0, &pages[..1]))?;
    batch.push(Span::new(&[0; 2], 131_072, 1, &pages[1..]))?;
    let inputs = [(input, Random::new(width as u64).normal(7 * width, 1.0))];
    compare(backend, &program, &batch, &inputs, ROW_ERROR)
}

fn normalize(
    backend: &dyn Backend,
    (extent, rows): (Rows, usize),
    [width, run]: [usize; 2],
    deviation: f32,
    accumulate: bool,
    then_scale: Option<f32>,
) -> Check {
    let mut random = Random::new(width as u64);
    let mut program = Program::new(Limits::new(7, 3));
    let (input, output) = (program.add_buffer(extent, width)?, program.add_buffer(extent, width)?);
    let mut inputs = vec![(input, random.normal(rows * width, deviation))];
    inputs[0].1[..run].fill(0.0);
    let mut op = Normalize::new(input, random.norm(run), output);
    if accumulate {
        op = op.accumulating();
        inputs.push((output, random.normal(rows * width, 1.0)));
    }
    program.push(op)?;
    if let Some(scale) = then_scale {
        program.push(Elementwise::new(output, Activation::Identity, input).with_scale(scale))?;
    }
    compare(backend, &program, &plain_batch(&[0; 5], 2)?, &inputs, ROW_ERROR)
}

fn elementwise(
    backend: &dyn Backend,
    (extent, rows): (Rows, usize),
    [width, input_width]: [usize; 2],
    columns: Option<Columns>,
    activation: Activation,
    operands: [bool; 2],
) -> Check {
    let mut random = Random::new(width as u64);
    let mut program = Program::new(Limits::new(7, 3));
    let input = program.add_buffer(extent, input_width)?;
    let mut op = Elementwise::new(input, activation, program.add_buffer(extent, width)?);
    op.columns = columns;
    op.scale =
        if activation == Activation::Tanh || operands == [false, true] { -30.0 } else { 1.0 };
    let mut inputs = vec![(input, random.normal(rows * input_width, 2.0))];
    // In the first row, every exponential overflows or vanishes.
    inputs[0].1[..input_width].iter_mut().for_each(|value| *value *= 1e4);
    for (operand, is_used) in [&mut op.factor, &mut op.addend].into_iter().zip(operands) {
        if is_used {
            let buffer = *operand.insert(program.add_buffer(extent, width)?);
            inputs.push((buffer, random.normal(rows * width, 1.0)));
        }
    }
    program.push(op)?;
    compare(backend, &program, &plain_batch(&[0; 5], 2)?, &inputs, ROW_ERROR)
}
