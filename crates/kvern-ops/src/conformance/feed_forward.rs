//! Cases for a gated product and the down product after it, which a backend may run as one.

use kvern_formats::{Activation, WeightType};

use super::check::{Loaded, expect_close, plain_batch};
use super::matmul::{DENSE_ERROR, QUANTISED_ERROR};
use super::{Case, Check};
use crate::random::Random;
use crate::{Backend, GatedProject, Limits, OpKind, Program, Project, Reference, Rows};

/// The rows of the down matrix.
const OUTPUTS: usize = 128;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Form {
    Normed,
    /// The same, with GELU.
    Gelu,
    /// No norm, and tokens of very different sizes, from zeros to far beyond the range of f16.
    Uneven,
    /// One matrix is both gate and up, and the tokens are multiples of its rows. So hidden values are
    /// as large as an input of that length can make them.
    Aligned,
}

#[derive(Clone, Copy)]
struct Block {
    ty: WeightType,
    tokens: usize,
    hidden: usize,
    cols: usize,
    form: Form,
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &ty in WeightType::ALL {
        let mut shapes = vec![(256, 256, 256, Form::Aligned)];
        if matches!(ty, WeightType::F16 | WeightType::Q8_0 | WeightType::Q4K) {
            shapes.extend([
                (3, 256, 256, Form::Normed),
                (40, 512, 256, Form::Gelu),
                (70, 256, 2048, Form::Uneven),
                (130, 1280, 256, Form::Normed),
            ]);
        }
        if ty == WeightType::Q8_0 {
            shapes.extend([(70, 288, 96, Form::Normed), (1100, 1536, 96, Form::Normed)]);
        }
        cases.extend(shapes.into_iter().map(|(tokens, hidden, cols, form)| {
            let name =
                format!("type={ty},tokens={tokens},hidden={hidden},cols={cols},form={form:?}");
            Case::new(OpKind::GatedMatmul, name, move |backend| {
                feed_forward(backend, Block { ty, tokens, hidden, cols, form })
            })
            .essential_if(ty == WeightType::Q4K)
        }));
    }
    cases
}

fn feed_forward(backend: &dyn Backend, Block { ty, tokens, hidden, cols, form }: Block) -> Check {
    let mut random = Random::new((tokens * hidden + cols) as u64);
    let mut program = Program::new(Limits::new(tokens + 2, 2));
    let input = program.add_buffer(Rows::Tokens, cols)?;
    let between = program.add_buffer(Rows::Tokens, hidden)?;
    let output = program.add_buffer(Rows::Tokens, OUTPUTS)?;

    let gate = random.matrix(ty, hidden, cols)?;
    let up = if form == Form::Aligned { gate.clone() } else { random.matrix(ty, hidden, cols)? };
    let mut values = random.normal(tokens * cols, 3.0);
    for (token, row) in values.chunks_mut(cols).enumerate() {
        let factor = match form {
            Form::Normed | Form::Gelu => continue,
            Form::Uneven => [1.0, 1e5, 1e-3, 0.0][token % 4],
            Form::Aligned => {
                ty.decode(gate.row(token % hidden), row);
                50.0
            }
        };
        row.iter_mut().for_each(|value| *value *= factor);
    }

    let norm = matches!(form, Form::Normed | Form::Gelu).then(|| random.norm(cols));
    let activation = if form == Form::Gelu { Activation::Gelu } else { Activation::Silu };
    let gated = GatedProject::new(input, gate, up, between);
    program.push(gated.with_norm(norm).with_activation(activation).transient())?;
    program.push(Project::new(between, [(random.matrix(ty, OUTPUTS, hidden)?, output)]))?;

    let batch = plain_batch(&vec![0; tokens], 0)?;
    let result_of = |backend: &dyn Backend| {
        let mut loaded = Loaded::new(backend, &program)?;
        loaded.write(input, &values)?;
        loaded.run(&batch)?;
        loaded.rows(output, &batch)
    };
    // The gated product's bound, and the down product's error beside it.
    let bound = 3.0 * if ty.dense().is_some() { DENSE_ERROR } else { QUANTISED_ERROR };
    let (actual, expected) = (result_of(backend)?, result_of(&Reference::default())?);
    expect_close("the down product", &actual, &expected, OUTPUTS, bound)
}
