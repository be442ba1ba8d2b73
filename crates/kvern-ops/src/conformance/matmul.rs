//! Cases for the ops over weights, and for gathering rows.

use kvern_formats::{Matrix, SharedBytes, WeightType};

use super::check::{Loaded, expect_close, plain_batch};
use super::{Case, Check};
use crate::random::Random;
use crate::{Backend, Batch, BufferId, Limits, Op, OpKind, Program, Reference, Rows, Span};

/// Expanding weights is exact, apart from the order of two multiplications.
const DECODE_ERROR: f64 = 1e-6;
/// Kernels may round both factors of each product to f16, and keep short sums in it.
const DENSE_ERROR: f64 = 3e-3;
/// Rounding activations to 8 bits in blocks of 32 costs 0.55% on normal values.
const QUANTISED_ERROR: f64 = 1.2e-2;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Form {
    Plain,
    /// Adds to the output.
    Accumulate,
    /// A norm, and three matrices of different types and heights.
    Fused,
    /// Inputs far beyond the range of f16, as real feed-forward layers give.
    Large,
    /// Weights that start on an odd address.
    Unaligned,
    /// A batch that wants no outputs.
    Empty,
    Gated,
    /// A gate and an up matrix of different types.
    GatedMixed,
}

#[derive(Clone, Copy)]
struct Product {
    ty: WeightType,
    tokens: usize,
    rows: usize,
    cols: usize,
    form: Form,
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new(OpKind::SelectRows, "width=100,spans=3".into(), select_rows)];
    for &ty in WeightType::ALL {
        let (narrow, wide) = match ty.block_values() {
            1 => (100, 1091),
            32 => (96, 1120),
            _ => (256, 1280),
        };
        cases.push(Case::new(OpKind::Embed, format!("type={ty}"), move |backend| {
            embed(backend, ty, wide)
        }));
        let mut products = vec![
            (1, 67, narrow, Form::Plain),
            (1, 256, wide, Form::Accumulate),
            (3, 33, wide, Form::Plain),
            (37, 131, narrow, Form::Accumulate),
            (130, 64, wide, Form::Plain),
            (1, 100, wide, Form::Gated),
            (41, 100, narrow, Form::Gated),
        ];
        if matches!(ty, WeightType::F16 | WeightType::Q8_0 | WeightType::Q4K) {
            products.extend([1, 2, 8, 9, 64].map(|tokens| (tokens, 128, 512, Form::Fused)));
            products.extend([1, 40].map(|tokens| (tokens, 48, 512, Form::Large)));
            products.extend([1, 40].map(|tokens| (tokens, 48, 256, Form::Unaligned)));
            products.extend([1, 40].map(|tokens| (tokens, 96, 256, Form::GatedMixed)));
            products.extend([
                (5, 48, 256, Form::Empty),
                (1, 40, 14336, Form::Plain),
                (256, 384, 256, Form::Plain),
            ]);
        }
        cases.extend(products.into_iter().map(|(tokens, rows, cols, form)| {
            let is_gated = matches!(form, Form::Gated | Form::GatedMixed);
            let op = if is_gated { OpKind::GatedMatmul } else { OpKind::Matmul };
            let name = format!("type={ty},tokens={tokens},rows={rows},cols={cols},form={form:?}");
            Case::new(op, name, move |backend| {
                product(backend, Product { ty, tokens, rows, cols, form })
            })
        }));
    }
    cases
}

/// Runs a program on a backend and on the reference, and compares what its op writes.
fn compare(
    backend: &dyn Backend,
    program: &Program,
    batch: &Batch,
    inputs: &[(BufferId, Vec<f32>)],
    bound: f64,
) -> Check {
    let mut sides = [Loaded::new(backend, program)?, Loaded::new(&Reference::default(), program)?];
    for loaded in &mut sides {
        inputs.iter().try_for_each(|(buffer, values)| loaded.write(*buffer, values))?;
        loaded.run(batch)?;
    }
    let [tested, reference] = &mut sides;
    for (index, spec) in program.buffers().iter().enumerate() {
        let buffer = BufferId(index);
        let bound = if program.ops()[0].writes().contains(&buffer) { bound } else { 0.0 };
        let (actual, expected) = (tested.rows(buffer, batch)?, reference.rows(buffer, batch)?);
        expect_close(&format!("buffer {index}"), &actual, &expected, spec.width, bound)?;
    }
    Ok(())
}

fn embed(backend: &dyn Backend, ty: WeightType, width: usize) -> Check {
    let mut program = Program::new(Limits::new(8, 1));
    let output = program.add_buffer(Rows::Tokens, width)?;
    program.push(Op::Embed { table: Random::new(1).matrix(ty, 51, width)?, output })?;
    compare(backend, &program, &plain_batch(&[50, 0, 7, 7, 31], 0)?, &[], DECODE_ERROR)
}

fn select_rows(backend: &dyn Backend) -> Check {
    let mut program = Program::new(Limits::new(20, 6));
    let (input, output) =
        (program.add_buffer(Rows::Tokens, 100)?, program.add_buffer(Rows::Outputs, 100)?);
    program.push(Op::SelectRows { input, output })?;
    let mut batch = Batch::default();
    for (slot, outputs) in [1, 0, 3].into_iter().enumerate() {
        batch.push(Span::new(&[0; 5], 0, slot, &[slot as u32]).with_outputs(outputs))?;
    }
    compare(backend, &program, &batch, &[(input, Random::new(2).normal(15 * 100, 1.0))], 0.0)
}

fn product(backend: &dyn Backend, Product { ty, tokens, rows, cols, form }: Product) -> Check {
    let mut random = Random::new((tokens * rows + cols) as u64);
    let (extent, used) =
        if form == Form::Empty { (Rows::Outputs, 0) } else { (Rows::Tokens, tokens) };
    let mut program = Program::new(Limits::new(tokens + 2, 2));
    let (input, output) = (program.add_buffer(extent, cols)?, program.add_buffer(extent, rows)?);
    let mut inputs =
        vec![(input, random.normal(used * cols, if form == Form::Large { 1e5 } else { 3.0 }))];

    let mut matrix = random.matrix(ty, rows, cols)?;
    if form == Form::Unaligned {
        let shifted = SharedBytes::from([&[0], &matrix.data()[..]].concat());
        matrix = Matrix::new(ty, rows, cols, shifted.slice(1..shifted.len()).unwrap_or(shifted))?;
    }
    let mut bound = if ty.dense().is_some() { DENSE_ERROR } else { QUANTISED_ERROR };
    let op = match form {
        Form::Gated | Form::GatedMixed => {
            let up_type = if form == Form::Gated { ty } else { WeightType::Q5K };
            // Two errors meet in each product, and a few large products make up most of a row.
            bound = 2.5 * if form == Form::Gated { bound } else { QUANTISED_ERROR };
            let (norm, up) = (Some(random.norm(cols)), random.matrix(up_type, rows, cols)?);
            Op::GatedProject { input, norm, gate: matrix, up, output }
        }
        Form::Fused => {
            let mut targets = vec![(matrix, output)];
            for (ty, rows) in [(ty, 40), (WeightType::Q6K, 64)] {
                targets.push((random.matrix(ty, rows, cols)?, program.add_buffer(extent, rows)?));
            }
            bound = QUANTISED_ERROR;
            Op::Project { input, norm: Some(random.norm(cols)), targets, accumulate: false }
        }
        _ => {
            let accumulate = form == Form::Accumulate;
            if accumulate {
                inputs.push((output, random.normal(used * rows, 1.0)));
            }
            Op::Project { input, norm: None, targets: vec![(matrix, output)], accumulate }
        }
    };
    program.push(op)?;
    compare(backend, &program, &plain_batch(&vec![0; tokens], 0)?, &inputs, bound)
}
