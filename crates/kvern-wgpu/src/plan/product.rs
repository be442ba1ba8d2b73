//! Products with weight matrices: a kernel that prepares the activations, and then a matvec for a
//! few tokens or a matmul for many.

use kvern_formats::{Activation, Norm};
use kvern_ops::{BufferId, GatedProject, Project, Result, Target};

use super::handover::{Handover, RUN_BYTES};
use super::method::{Form, Method, cooperative, handing_team, matmul, matvec};
use super::operand::{Combine, NAMES, Operand, PartParams};
use super::{Binding, Launches, MAX_GROUPS, Planner, Scratch, Step, check_groups, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::weights::RUN;

/// Up to here, reading the weights once for each four tokens beats a mostly empty tile.
const MATVEC_TOKENS: usize = 12;

/// One dispatch of a product.
enum Stage {
    Prepare { dispatch: usize, row_groups: usize, params: [usize; 3], is_handed: bool },
    Multiply { dispatch: usize, group_tokens: usize, params: Box<PartParams> },
}

impl Stage {
    fn launch(&self, tokens: usize, launches: &mut Launches) {
        match self {
            // The op before this one has just run, and left its output rounded.
            Self::Prepare { is_handed: true, .. } if !launches.is_empty() => {}
            Self::Prepare { dispatch, row_groups, params, .. } => {
                launches.push(*dispatch, [*row_groups, tokens, 1], params);
            }
            Self::Multiply { dispatch, group_tokens, params } => {
                let grid = [params.groups, tokens.div_ceil(*group_tokens), 1];
                launches.push(*dispatch, grid, &params.with_tokens(tokens));
            }
        }
    }
}

/// What is done with the sums.
#[derive(Clone, Copy)]
struct Ending {
    /// Their index among the plan's constants.
    biases: Option<usize>,
    /// For a gate.
    activation: Activation,
}

/// What all the stages of one product share.
#[derive(Clone, Copy)]
struct Input {
    buffer: BufferId,
    /// The index of the norm's weights, and its epsilon.
    norm: Option<(usize, f32)>,
    rounded: Scratch,
    is_handed: bool,
    ending: Ending,
}

impl Planner<'_, '_> {
    pub(super) fn project(&mut self, op: &Project) -> Result<Step> {
        let combine = if op.accumulate { Combine::Add } else { Combine::Replace };
        let (mut operands, mut bias_start) = (Vec::new(), 0);
        for Target { matrix, output, .. } in &op.targets {
            let parts = self.operands(matrix, *output)?.into_iter();
            operands.extend(parts.map(|operand| Operand { combine, bias_start, ..operand }));
            bias_start += matrix.rows();
        }
        let biases = op.targets.iter().any(|target| target.bias.is_some()).then(|| {
            let bias = |target: &Target| {
                target.bias.as_ref().map_or(vec![0.0; target.matrix.rows()], |bias| bias.to_vec())
            };
            self.constants(&op.targets.iter().flat_map(bias).collect())
        });
        let ending = Ending { biases, activation: Activation::Identity };
        self.product(op.input, op.norm.as_ref(), &operands, ending)
    }

    pub(super) fn gated_project(&mut self, op: &GatedProject) -> Result<Step> {
        let mut operands = self.operands(&op.gate, op.output)?;
        let ups = self.operands(&op.up, op.output)?.into_iter();
        operands.extend(ups.map(|operand| Operand { combine: Combine::Gate, ..operand }));
        let ending = Ending { biases: None, activation: op.activation };
        self.product(op.input, op.norm.as_ref(), &operands, ending)
    }

    fn product(
        &mut self,
        buffer: BufferId,
        norm: Option<&Norm>,
        operands: &[Operand],
        ending: Ending,
    ) -> Result<Step> {
        let (spec, index) = (self.program.buffers()[buffer.0], self.plan.steps.len());
        check_groups("rows in a product", spec.max_rows)?;
        let input = Input {
            buffer,
            norm: norm.map(|norm| (self.constants(&norm.weight), norm.epsilon)),
            rounded: Self::rounded(index),
            is_handed: self.handed_to == Some(index),
            ending,
        };
        let many = self.traits.fragments.map_or(Method::Matmul, Method::Cooperative);
        let mut routes = Vec::new();
        for (most, method) in
            [(1, Method::Matvec(1)), (MATVEC_TOKENS, Method::Matvec(4)), (usize::MAX, many)]
        {
            let (mut stages, mut prepared, mut rest) = (Vec::new(), None, operands);
            while let [first, ..] = rest {
                let form = method.form(first);
                if prepared.replace(form) != Some(form) {
                    stages.push(self.prepare(input, method, form, most.min(spec.max_rows))?);
                }
                let (count, is_gated) = sharing(method, rest);
                let is_whole = count == operands.len() && (is_gated || count == 1);
                let handover = if is_whole && method == Method::Matvec(1) {
                    let fits = RUN / 4 * handing_team(first) <= self.traits.wide_threads;
                    self.handover(first.output, fits && first.matrix_rows.is_multiple_of(RUN))?
                } else {
                    Handover::NONE
                };
                stages.push(self.multiply(input, method, &rest[..count], is_gated, &handover)?);
                rest = &rest[count..];
            }
            routes.push((most, stages));
        }
        Ok(Box::new(move |tables, launches| {
            let tokens = tables.rows(spec.rows);
            if let Some((_, stages)) = routes.iter().find(|(most, _)| (1..=*most).contains(&tokens))
            {
                stages.iter().for_each(|stage| stage.launch(tokens, launches));
            }
        }))
    }

    fn prepare(&mut self, input: Input, method: Method, form: Form, rows: usize) -> Result<Stage> {
        let columns = self.program.buffers()[input.buffer.0].width;
        let (runs, (norm, epsilon)) = (columns.div_ceil(RUN), input.norm.unzip());
        let mut bindings = named([("input", Binding::Buffer(input.buffer))]);
        let (label, shader, row_groups) = if form == Form::Bytes {
            self.scratch(input.rounded, rows * runs * RUN_BYTES)?;
            let handover = Handover { scratch: Some(input.rounded), norm };
            bindings.extend(handover.bindings());
            let shader = handover.shader(Shader::new(), THREADS).file(wgsl!("product/round"));
            ("round activations", shader, columns.div_ceil(THREADS))
        } else {
            let (name, bytes) = if form == Form::Floats { ("FLOATS", 4) } else { ("HALVES", 2) };
            bindings.extend(named([
                ("norm", norm.map_or(Binding::Nothing, Binding::Constants)),
                ("prepared", self.scratch(Scratch::Prepared, rows * runs * RUN * bytes)?),
                ("row_scales", self.scratch(Scratch::Factors, 4 * rows)?),
            ]));
            let shader = Shader::new()
                .constant("FORM", name)
                .constant("HAS_NORM", norm.is_some())
                .constant("ROWS_ARE_ALIGNED", columns.is_multiple_of(4))
                .file(wgsl!("reduce"))
                .file(wgsl!("product/prepare"));
            // Each workgroup of a row measures all of it, which pays only while rows are few.
            let is_few = matches!(method, Method::Matvec(_));
            ("prepare activations", shader, if is_few { columns.div_ceil(4 * THREADS) } else { 1 })
        };
        Ok(Stage::Prepare {
            dispatch: self.dispatch(format!("{label} {columns}"), shader, bindings),
            row_groups,
            params: [columns, runs, epsilon.unwrap_or(0.0).to_bits() as usize],
            is_handed: input.is_handed && method == Method::Matvec(1),
        })
    }

    fn multiply(
        &mut self,
        input: Input,
        method: Method,
        operands: &[Operand],
        is_gated: bool,
        handover: &Handover,
    ) -> Result<Stage> {
        let (label, (shader, mut files, [group_rows, group_tokens])) = match method {
            Method::Matvec(tokens) => ("matvec", matvec(tokens, &operands[0], handover)),
            Method::Matmul => ("matmul", matmul()),
            Method::Cooperative(fragments) => ("cooperative matmul", cooperative(fragments)),
        };
        let is_rounded = method.form(&operands[0]) == Form::Bytes;
        let mut label = label.to_owned();
        let Ending { biases, activation } = input.ending;
        let shader = shader.constant("HAS_BIAS", biases.is_some()).activation(activation)?;
        let mut shader = Operand::shader(shader, operands)?;
        let mut bindings = named([
            (
                "prepared",
                Binding::Scratch(if is_rounded { input.rounded } else { Scratch::Prepared }),
            ),
            ("row_scales", Binding::Scratch(Scratch::Factors)),
            ("biases", biases.map_or(Binding::Nothing, Binding::Constants)),
        ]);
        bindings.extend(handover.bindings());
        files.push(wgsl!("product/output"));
        for (name, operand) in NAMES.into_iter().zip(operands) {
            // The up projection of a gated pair only gives its sums.
            let files = if is_gated && name != NAMES[0] { &files[..1] } else { &files };
            shader =
                files.iter().fold(shader.each(name), |shader, file| shader.file_as(name, file));
            bindings
                .push((format!("{name}_weights"), Binding::Weights(operand.part.buffer.clone())));
            bindings.push((format!("{name}_output"), Binding::Buffer(operand.output)));
            label += &format!(" {} {}x{}", operand.ty, operand.part.rows.len(), operand.columns);
        }
        let main = if is_gated { wgsl!("product/matvec_gated") } else { wgsl!("product/main") };
        let shader = shader.file(wgsl!("reduce")).file(wgsl!("product/combine")).file(main);
        let epsilon = input.norm.filter(|_| is_rounded).map(|(_, epsilon)| epsilon);
        let params = PartParams::new(operands, group_rows, is_gated).with_norm(epsilon);
        Ok(Stage::Multiply {
            dispatch: self.dispatch(label, shader, bindings),
            group_tokens,
            params: Box::new(params),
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
