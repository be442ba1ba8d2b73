//! Which ops and types each backend says that it runs.

use kvern_formats::{
    Activation, CacheLayout, CacheType, MatrixStack, Mixture, Rope, RopePairing, Router, WeightType,
};

use crate::random::Random;
use crate::{
    Append, Attend, Attention, Convolve, Elementwise, Embed, Experts, GatedDeltaNet,
    GatedLinearAttn, GatedProject, Indexer, Limits, Normalize, Op, OpKind, Program, Project,
    Result, Rotate, Rows, StreamAction, Streams, Target, TopK,
};

/// One op on one type.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SupportRow {
    /// The op.
    pub op: OpKind,
    /// The weight type or cache type.
    pub ty: &'static str,
    /// For each backend, whether it runs every form of the op on that type.
    pub supported: Vec<bool>,
}

/// Answers as [`crate::Backend::supports`] does, though perhaps with no device behind it.
pub type Supports<'a> = dyn Fn(&Program, &Op) -> Result<()> + 'a;

/// Asks each backend about every op and type, at an ordinary shape. Rows are grouped by op.
pub fn matrix(backends: &[&Supports<'_>]) -> Result<Vec<SupportRow>> {
    let weights = WeightType::ALL.iter().map(|&ty| (ty.name(), weight_ops(ty)));
    let caches = CacheType::ALL.iter().map(|&ty| (ty.name(), cache_ops(ty)));
    let mut rows = Vec::new();
    for (ty, program) in weights.chain(caches) {
        let program = program?;
        for &op in OpKind::ALL {
            let forms: Vec<_> = program.ops().iter().filter(|form| form.kind() == op).collect();
            let runs_all = |supports: &&Supports<'_>| {
                forms.iter().all(|form| supports(&program, form).is_ok())
            };
            if !forms.is_empty() {
                rows.push(SupportRow {
                    op,
                    ty,
                    supported: backends.iter().map(runs_all).collect(),
                });
            }
        }
    }
    rows.sort_by_key(|row| row.op);
    Ok(rows)
}

const WIDTH: usize = 256;

fn weight_ops(ty: WeightType) -> Result<Program> {
    let matrix = Random::new(0).matrix(ty, WIDTH, WIDTH)?;
    let mut program = Program::new(Limits::new(512, 1));
    let (input, output) =
        (program.add_buffer(Rows::Tokens, WIDTH)?, program.add_buffer(Rows::Tokens, WIDTH)?);
    program.push(Embed::new(matrix.clone(), output).with_scale(2.0))?;
    let target = Target::new(matrix.clone(), output).with_bias(Some([1.0; WIDTH].into()));
    program.push(Project::new(input, [target]))?;
    let stack = MatrixStack::new(vec![matrix.clone(); 2])?;
    let router = Router::new(Random::new(0).matrix(WeightType::F32, 2, WIDTH)?, 1);
    let mixture = Mixture::new(router, [stack.clone(), stack.clone(), stack]);
    program.push(Experts::new(input, Random::new(0).norm(WIDTH), mixture))?;
    let gated = GatedProject::new(input, matrix.clone(), matrix, output);
    program.push(gated.clone())?;
    program.push(gated.with_activation(Activation::Gelu))?;
    Ok(program)
}

fn cache_ops(ty: CacheType) -> Result<Program> {
    let mut program = Program::new(Limits::new(512, 1));
    let mut buffer = || program.add_buffer(Rows::Tokens, WIDTH);
    let (operands, output) = ([buffer()?, buffer()?, buffer()?], buffer()?);
    let layout = CacheLayout::new(ty, ty, 2, WIDTH / 2)?;
    for cache in [program.add_cache(layout), program.add_window_cache(layout, 1024)] {
        let attention = Attention::new(operands, cache, 2);
        let rope = Rope::new(RopePairing::Adjacent, vec![1.0; WIDTH / 4]);
        let norm = Random::new(0).norm(WIDTH / 2);
        program.push(Append::new(attention.clone(), rope).with_head_norms([norm.clone(), norm]))?;
        program
            .push(Attend::new(attention, 1.0, output).with_learned_logits(Some([0.0; 2].into())))?;
    }
    let sparse = Attention::new(operands, program.add_cache(layout), 2);
    let blocks = program.add_buffer(Rows::Tokens, 512)?;
    program.push(Attend::new(sparse, 1.0, output).with_blocks(Some(blocks)))?;
    if ty == CacheType::F32 {
        push_f32_ops(&mut program)?;
    }
    let coded = program.add_typed_buffer(Rows::Fixed(128), WIDTH, ty)?;
    for float in [CacheType::F32, CacheType::F16] {
        let plain = program.add_typed_buffer(Rows::Fixed(128), WIDTH, float)?;
        program.push(Op::Cpy { source: plain, target: coded, qjl: false })?;
        program.push(Op::Cpy { source: coded, target: plain, qjl: false })?;
        if !ty.is_sealed() {
            program.push(Op::SetRows { source: plain, target: coded })?;
        }
    }
    Ok(program)
}

/// The ops that take nothing but f32.
fn push_f32_ops(program: &mut Program) -> Result<()> {
    let mut buffer = |width| program.add_buffer(Rows::Tokens, width);
    let inputs = [buffer(WIDTH)?, buffer(WIDTH)?, buffer(WIDTH)?, buffer(WIDTH)?];
    let (input, output) = (inputs[0], buffer(WIDTH)?);
    let delta_inputs = [buffer(3 * WIDTH)?, buffer(2)?, buffer(2)?];
    let highest = buffer(TopK::output_width(TopK::MAX_COUNT))?;
    let selected = program.add_buffer(Rows::Outputs, WIDTH)?;
    let [shifted, linear, delta] =
        [WIDTH, WIDTH * WIDTH / 2, WIDTH * WIDTH / 2].map(|values| program.add_state(values));
    program.push(Op::SelectRows { input, output: selected })?;
    program.push(TopK::new(input, TopK::MAX_COUNT, highest))?;
    program.push(Normalize::new(input, Random::new(0).norm(WIDTH), output))?;
    program.push(Elementwise::new(input, Activation::Sigmoid, output))?;
    program.push(Rotate::new(input, 2, Rope::new(RopePairing::Halves, vec![1.0]), output))?;
    program.push(Streams::new(StreamAction::Read, [input, inputs[1], output]))?;
    let (index, rope) = (program.add_index(WIDTH), Rope::new(RopePairing::Halves, vec![1.0]));
    program.push(Indexer::new([input, inputs[1]], &rope, index, output))?;
    program.push(Convolve::new(input, [1.0; 2 * WIDTH].into(), shifted, output))?;
    program.push(GatedLinearAttn::new(inputs, [2, WIDTH / 2], linear, output))?;
    program.push(GatedDeltaNet::new(delta_inputs, [-1.0; 2].into(), [2, WIDTH / 2], delta, output))
}
