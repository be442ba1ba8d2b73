//! Products with weight matrices: a kernel that prepares the activations, and then a matvec for a
//! few tokens or a matmul for many.

use kvern_formats::{Activation, Norm};
use kvern_ops::{BufferId, GatedProject, Project, Result, Target};

use super::handover::{HANDED_TOKENS, Handover};
use super::launches::product_flops;
use super::method::{Method, RUN_TEAMS, Recipe, handing_team, matvec, run_file};
use super::operand::{Combine, NAMES, Operand, PartParams};
use super::prepare::{Input, Prepare};
use super::{Binding, Launches, MAX_GROUPS, Planner, Step, check_groups, named};
use crate::shader::wgsl;
use crate::weights::RUN;

/// The most tokens for each matvec, and how many of them it takes at a time. Up to the last, reading
/// the weights twice beats a mostly empty tile.
const MATVECS: [(usize, usize); 4] = [(1, 1), (2, 2), (4, 4), (16, 8)];

/// A dispatch that multiplies by up to three matrices.
pub(super) struct Multiply {
    dispatch: usize,
    group_tokens: usize,
    /// In all the matrices.
    weights: usize,
    params: Box<PartParams>,
}

impl Multiply {
    pub fn launch(&self, tokens: usize, launches: &mut Launches) {
        let grid = [self.params.groups, tokens.div_ceil(self.group_tokens), 1];
        let flops = grid[1] as u64 * product_flops(self.weights, self.group_tokens);
        launches.push_sliced(flops, self.dispatch, grid, &mut self.params.with_tokens(tokens));
    }
}

/// What is done with the sums.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    /// Their index among the plan's constants.
    biases: Option<usize>,
    /// For a gate.
    activation: Activation,
    /// Whether the operands are a gate and an up projection, which one matvec joins.
    is_gated: bool,
    handover: Handover,
}

impl Ending {
    /// The sums are only stored.
    pub const PLAIN: Self = Self {
        biases: None,
        activation: Activation::Identity,
        is_gated: false,
        handover: Handover::NONE,
    };
}

impl Planner<'_, '_> {
    pub(super) fn project(&mut self, op: &Project) -> Result<Step> {
        let combine = if op.accumulate { Combine::Add } else { Combine::Replace };
        let (mut operands, mut bias_start) = (Vec::new(), 0);
        for Target { matrix, output, .. } in &op.targets {
            let parts = self.operands(matrix, Binding::Buffer(*output))?.into_iter();
            operands.extend(parts.map(|operand| Operand { combine, bias_start, ..operand }));
            bias_start += matrix.rows();
        }
        let biases = op.targets.iter().any(|target| target.bias.is_some()).then(|| {
            let bias = |target: &Target| {
                target.bias.as_ref().map_or(vec![0.0; target.matrix.rows()], |bias| bias.to_vec())
            };
            self.constants(&op.targets.iter().flat_map(bias).collect())
        });
        let ending = Ending { biases, ..Ending::PLAIN };
        self.product(op.input, op.norm.as_ref(), &operands, ending)
    }

    pub(super) fn gated_project(&mut self, op: &GatedProject) -> Result<Step> {
        let mut operands = self.operands(&op.gate, Binding::Buffer(op.output))?;
        let ups = self.operands(&op.up, Binding::Buffer(op.output))?.into_iter();
        operands.extend(ups.map(|operand| Operand { combine: Combine::Gate, ..operand }));
        let ending = Ending { activation: op.activation, ..Ending::PLAIN };
        self.product(op.input, op.norm.as_ref(), &operands, ending)
    }

    fn product(
        &mut self,
        buffer: BufferId,
        norm: Option<&Norm>,
        operands: &[Operand],
        ending: Ending,
    ) -> Result<Step> {
        let spec = self.program.buffers()[buffer.0];
        check_groups("rows in a product", spec.max_rows)?;
        let input = self.input(buffer, norm);
        let many = Method::for_many(self.traits);
        let mut routes = Vec::new();
        let matvecs = MATVECS.map(|(most, tokens)| (most, Method::Matvec(tokens)));
        for (most, method) in matvecs.into_iter().chain([(usize::MAX, many)]) {
            let mut stages: Vec<(Option<Prepare>, Multiply)> = Vec::new();
            let (mut prepared, mut rest) = (None, operands);
            while let [first, ..] = rest {
                let form = method.form(first.ty);
                let prepare = (prepared.replace(form) != Some(form))
                    .then(|| self.prepare(&input, method, form, most.min(spec.max_rows)))
                    .transpose()?;
                let (count, is_gated) = sharing(method, rest);
                let is_whole = count == operands.len() && (is_gated || count == 1);
                let (recipe, handover) = match method {
                    Method::Matvec(tokens) if is_whole && tokens <= HANDED_TOKENS => {
                        self.last_matvec(first, tokens)?
                    }
                    _ => (method.recipe(first.runs()), Handover::NONE),
                };
                let ending = Ending { is_gated, handover, ..ending };
                stages.push((prepare, self.multiply(&input, recipe, &rest[..count], ending)?));
                rest = &rest[count..];
            }
            routes.push((most, stages));
            if most >= spec.max_rows {
                break;
            }
        }
        Ok(Box::new(move |tables, launches| {
            let tokens = tables.rows(spec.rows);
            let route = routes.iter().find(|(most, _)| (1..=*most).contains(&tokens));
            for (prepare, multiply) in route.into_iter().flat_map(|(_, stages)| stages) {
                prepare.iter().for_each(|prepare| prepare.launch(tokens, launches));
                multiply.launch(tokens, launches);
            }
        }))
    }

    /// The matvec that makes all of a few tokens' output, and hands it over where it can.
    fn last_matvec(&mut self, operand: &Operand, tokens: usize) -> Result<(Recipe, Handover)> {
        let team = handing_team(operand.matrix_rows, operand.runs());
        let fits = RUN_TEAMS * team <= self.traits.wide_threads;
        if let Binding::Buffer(output) = operand.output {
            let handover =
                self.handover(output, fits && operand.matrix_rows.is_multiple_of(RUN))?;
            if handover.scratch.is_some() {
                return Ok((matvec(tokens, team, RUN_TEAMS * team, &handover), handover));
            }
        }
        Ok((Method::Matvec(tokens).recipe(operand.runs()), Handover::NONE))
    }

    pub(super) fn multiply(
        &mut self,
        input: &Input,
        recipe: Recipe,
        operands: &[Operand],
        ending: Ending,
    ) -> Result<Multiply> {
        let Recipe { label, shader, mut files, is_matvec, rows, tokens, spare_bytes } = recipe;
        let Ending { biases, activation, is_gated, handover } = ending;
        let mut label = label.to_owned();
        let shader = shader.constant("HAS_BIAS", biases.is_some()).count("PART_GROUP_ROWS", rows);
        let shader = shader.activation(activation)?;
        let (mut shader, mut bindings) = self.reading(shader, operands, spare_bytes)?;
        bindings.extend(input.bindings());
        bindings.extend(handover.bindings());
        bindings.extend(named([("biases", biases.map_or(Binding::Nothing, Binding::Constants))]));
        files.push(wgsl!("product/output"));
        for (name, operand) in NAMES.into_iter().zip(operands) {
            // The up projection of a gated pair only gives its sums.
            let files = if is_gated && name != NAMES[0] { &files[..1] } else { &files };
            shader =
                files.iter().fold(shader.each(name), |shader, file| shader.file_as(name, file));
            if is_matvec {
                shader = shader.file_as(name, run_file(operand.ty, self.traits));
            }
            bindings.push((format!("{name}_output"), operand.output.clone()));
            label += &format!(" {} {}x{}", operand.ty, operand.part.rows.len(), operand.columns);
        }
        let main = if is_gated { wgsl!("product/matvec_gated") } else { wgsl!("product/main") };
        let shader = shader.file(wgsl!("reduce")).file(wgsl!("product/combine")).file(main);
        Ok(Multiply {
            dispatch: self.dispatch(label, shader, bindings),
            group_tokens: tokens,
            weights: operands.iter().map(|it| it.part.rows.len() * it.columns).sum(),
            params: Box::new(PartParams::new(operands, rows, is_gated).with_norm(input.epsilon())),
        })
    }
}

/// How many of the first operands share a dispatch, and whether they are a gated pair.
fn sharing(method: Method, operands: &[Operand]) -> (usize, bool) {
    if let (Method::Matvec(_), [gate, up]) = (method, operands)
        && (gate.combine, up.combine) == (Combine::Replace, Combine::Gate)
        && gate.is_dense() == up.is_dense()
    {
        return (2, true);
    }
    let joins = |&count: &usize| {
        let (others, last) = (&operands[..count - 1], &operands[count - 1]);
        // No kernel takes fewer than eight rows in a workgroup.
        PartParams::new(&operands[..count], 8, false).groups <= MAX_GROUPS
            && others
                .iter()
                .all(|other| other.output != last.output && other.is_dense() == last.is_dense())
    };
    ((1..=operands.len().min(NAMES.len())).take_while(joins).count(), false)
}
