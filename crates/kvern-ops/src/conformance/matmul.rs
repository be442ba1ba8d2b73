//! Cases for the ops over weights, and for gathering rows.

use kvern_formats::{Activation, WeightType};

use super::check::{compare, plain_batch};
use super::{Case, Check};
use crate::random::Random;
use crate::{
    Backend, Batch, Embed, GatedProject, Limits, Op, OpKind, Program, Project, Rows, Span, Target,
};

/// Expanding weights is exact, apart from the order of two multiplications.
const DECODE_ERROR: f64 = 1e-6;
/// Kernels may round both factors of each product to f16, and keep short sums in it.
pub(super) const DENSE_ERROR: f64 = 3e-3;
/// Rounding activations to 8 bits in blocks of 32 costs 0.55% on normal values.
pub(super) const QUANTISED_ERROR: f64 = 1.2e-2;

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
    /// A norm, and three matrices of which two have a bias.
    Biased,
    /// Adds a product and a bias to the output.
    BiasedAccumulate,
    /// Two matrices that are overlapping rows of a third, which is the last.
    Sliced,
    Gated,
    /// A gate with GELU.
    GatedGelu,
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
            embed(backend, ty, wide, 1.0)
        }));
        // These reach a type's own code in each sort of kernel. The rest is the same for a family.
        let own = [
            (1, 256, wide, Form::Accumulate),
            (3, 33, wide, Form::Plain),
            (37, 131, narrow, Form::Accumulate),
        ];
        let stands_for_family = matches!(ty, WeightType::F16 | WeightType::Q4K);
        let mut products = own.to_vec();
        products.extend([
            (1, 67, narrow, Form::Plain),
            (130, 64, wide, Form::Plain),
            (1, 100, wide, Form::Gated),
            (41, 100, narrow, Form::Gated),
        ]);
        if matches!(ty, WeightType::F16 | WeightType::Q8_0 | WeightType::Q4K) {
            cases.push(Case::new(OpKind::Embed, format!("type={ty},scale=50.6"), move |backend| {
                embed(backend, ty, wide, 50.6)
            }));
            for tokens in [1, 3, 70] {
                let forms = [Form::Biased, Form::BiasedAccumulate, Form::GatedGelu];
                products.extend(forms.map(|form| (tokens, 100, 512, form)));
            }
            products.extend([1, 40].map(|tokens| (tokens, 67, 256, Form::Sliced)));
            products.extend([1, 2, 8, 9, 16, 17, 64].map(|tokens| (tokens, 128, 512, Form::Fused)));
            products.extend([1, 40].map(|tokens| (tokens, 48, 512, Form::Large)));
            products.extend([1, 40].map(|tokens| (tokens, 48, 256, Form::Unaligned)));
            products.extend([1, 40].map(|tokens| (tokens, 96, 256, Form::GatedMixed)));
            products.extend([
                (5, 48, 256, Form::Empty),
                (16, 128, 512, Form::Plain),
                (1, 40, 14336, Form::Plain),
                (1, 40, 28672, Form::Plain),
                (256, 384, 256, Form::Plain),
            ]);
        }
        if ty == WeightType::Q8_0 {
            // More tokens than one item of the CPU's work takes, and several tiles in an item.
            products.extend([(545, 400, 96, Form::Accumulate), (40, 400, 544, Form::Gated)]);
        }
        cases.extend(products.into_iter().map(|shape @ (tokens, rows, cols, form)| {
            let is_gated = matches!(form, Form::Gated | Form::GatedGelu | Form::GatedMixed);
            let op = if is_gated { OpKind::GatedMatmul } else { OpKind::Matmul };
            let name = format!("type={ty},tokens={tokens},rows={rows},cols={cols},form={form:?}");
            Case::new(op, name, move |backend| {
                product(backend, Product { ty, tokens, rows, cols, form })
            })
            .essential_if(stands_for_family || own.contains(&shape))
        }));
    }
    cases
}

fn embed(backend: &dyn Backend, ty: WeightType, width: usize, scale: f32) -> Check {
    let mut program = Program::new(Limits::new(8, 1));
    let output = program.add_buffer(Rows::Tokens, width)?;
    program.push(Embed::new(Random::new(1).matrix(ty, 51, width)?, output).with_scale(scale))?;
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

    let gap = usize::from(form == Form::Unaligned);
    let matrix = random.matrices(ty, 1, [rows, cols], gap)?.remove(0);
    let mut bound = if ty.dense().is_some() { DENSE_ERROR } else { QUANTISED_ERROR };
    let op: Op = match form {
        Form::Gated | Form::GatedGelu | Form::GatedMixed => {
            let up_type = if form == Form::GatedMixed { WeightType::Q5K } else { ty };
            // Two errors meet in each product, and a few large products make up most of a row.
            bound = 2.5 * if form == Form::GatedMixed { QUANTISED_ERROR } else { bound };
            let (norm, up) = (random.norm(cols), random.matrix(up_type, rows, cols)?);
            let activation =
                if form == Form::GatedGelu { Activation::Gelu } else { Activation::Silu };
            GatedProject::new(input, matrix, up, output)
                .with_norm(norm)
                .with_activation(activation)
                .into()
        }
        Form::Fused | Form::Biased => {
            let mut targets = vec![Target::new(matrix, output)];
            // Over many tokens, some short row's error would lie far above the usual by chance.
            let second_rows = if form == Form::Biased || tokens > 9 { 136 } else { 40 };
            for (ty, rows) in [(ty, second_rows), (WeightType::Q6K, 64)] {
                let output = program.add_buffer(extent, rows)?;
                targets.push(Target::new(random.matrix(ty, rows, cols)?, output));
            }
            for target in targets.iter_mut().step_by(2).filter(|_| form == Form::Biased) {
                target.bias = Some(random.normal(target.matrix.rows(), 1.0).into());
            }
            bound = QUANTISED_ERROR;
            Project::new(input, targets).with_norm(random.norm(cols)).into()
        }
        Form::Sliced => {
            let mut targets = Vec::new();
            for part in [0..40, 33..rows].into_iter().filter_map(|rows| matrix.slice(rows)) {
                let output = program.add_buffer(extent, part.rows())?;
                targets.push((part, output));
            }
            targets.push((matrix, output));
            Project::new(input, targets).into()
        }
        _ => {
            let mut op = Project::new(input, [(matrix, output)]);
            if form == Form::BiasedAccumulate {
                op.targets[0].bias = Some(random.normal(rows, 3.0).into());
            }
            op.accumulate = matches!(form, Form::Accumulate | Form::BiasedAccumulate);
            if op.accumulate {
                inputs.push((output, random.normal(used * rows, 1.0)));
            }
            op.into()
        }
    };
    program.push(op)?;
    compare(backend, &program, &plain_batch(&vec![0; tokens], 0)?, &inputs, bound)
}
