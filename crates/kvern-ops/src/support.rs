//! Which ops and types each backend says that it runs.

use kvern_formats::{CacheLayout, CacheType, Rope, RopePairing, WeightType};

use crate::random::Random;
use crate::{Attention, Limits, Op, OpKind, Program, Result, Rows};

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
    program.push(Op::Embed { table: matrix.clone(), output })?;
    program.push(Op::Project {
        input,
        norm: None,
        targets: vec![(matrix.clone(), output)],
        accumulate: false,
    })?;
    program.push(Op::GatedProject {
        input,
        norm: None,
        gate: matrix.clone(),
        up: matrix,
        output,
    })?;
    Ok(program)
}

fn cache_ops(ty: CacheType) -> Result<Program> {
    let mut program = Program::new(Limits::new(512, 1));
    let mut buffer = || program.add_buffer(Rows::Tokens, WIDTH);
    let (operands, output) = ([buffer()?, buffer()?, buffer()?], buffer()?);
    let attention =
        Attention::new(operands, program.add_cache(CacheLayout::new(ty, ty, 2, WIDTH / 2)?), 2);
    let rope = Rope::new(RopePairing::Adjacent, vec![1.0; WIDTH / 4]);
    program.push(Op::Append { attention: attention.clone(), rope })?;
    program.push(Op::Attend { attention, scale: 1.0, output })?;
    if ty == CacheType::F32 {
        let selected = program.add_buffer(Rows::Outputs, WIDTH)?;
        program.push(Op::SelectRows { input: output, output: selected })?;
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
