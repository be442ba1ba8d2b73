//! Products with weight matrices: a kernel that prepares the activations, and then a matvec for a
//! few tokens or a matmul for many.

use kvern_formats::{Matrix, Norm, WeightType};
use kvern_ops::{BufferId, Result};

use super::formats::float_name;
use super::{
    Binding, Launches, MAX_GROUPS, Planner, Scratch, Step, check_groups, named, used_rows,
};
use crate::gpu::Fragments;
use crate::kernel::PARAMETER_WORDS;
use crate::knob;
use crate::shader::{Shader, THREADS, wgsl};
use crate::weights::{Blocks, Part, RUN};

/// The names under which the matrices of one dispatch appear in its shader.
const NAMES: [&str; 3] = ["first", "second", "third"];
const PART_WORDS: usize = 8;
/// Up to here, reading the weights once for each four tokens beats a mostly empty tile.
const MATVEC_TOKENS: usize = 12;

/// What becomes of the value that an output holds, as `product/combine.wgsl` numbers it.
#[derive(Clone, Copy, PartialEq)]
enum Combine {
    Replace,
    Add,
    Gate,
}

/// A part of a matrix, with its output.
#[derive(Clone)]
pub(super) struct Operand {
    pub part: Part,
    ty: WeightType,
    matrix_rows: usize,
    columns: usize,
    output: BufferId,
    combine: Combine,
}

impl Operand {
    pub fn runs(&self) -> usize {
        self.columns.div_ceil(RUN)
    }

    fn is_dense(&self) -> bool {
        self.ty.dense().is_some()
    }

    /// Adds the unpack routines of operands that are all dense, or all quantised.
    pub fn shader<'a>(
        mut shader: Shader,
        operands: impl IntoIterator<Item = &'a Self>,
    ) -> Result<Shader> {
        for (name, operand) in NAMES.into_iter().zip(operands) {
            if name == NAMES[0] {
                let (vectors, form) = if operand.is_dense() {
                    (8, wgsl!("weights/dense"))
                } else {
                    (3, wgsl!("weights/quantised"))
                };
                shader =
                    shader.count("INPUT_VECTORS", vectors).file(wgsl!("weights/part")).file(form);
            }
            let blocks = Blocks::of(operand.ty)?;
            shader = shader
                .constant(format_args!("{name}_ALIGNED"), operand.part.is_aligned)
                .constant(format_args!("{name}_FLOAT"), float_name(operand.ty.dense()))
                .count(format_args!("{name}_BLOCK_VALUES"), blocks.values)
                .count(format_args!("{name}_BLOCK_BYTES"), blocks.bytes)
                .count(format_args!("{name}_BODY_START"), blocks.body.start)
                .count(format_args!("{name}_BODY_BYTES"), blocks.body.len())
                .file_as(name, wgsl!("weights/blocks"))
                .file_as(name, blocks.unpack);
        }
        Ok(shader)
    }
}

/// The `Params` of `weights/part.wgsl`, and the workgroups along x, at `group_rows` rows each.
pub(super) fn product_params(
    operands: &[Operand],
    tokens: usize,
    group_rows: usize,
) -> ([usize; PARAMETER_WORDS], usize) {
    let (mut params, mut groups) = ([0; PARAMETER_WORDS], 0);
    let (parts, common) = params.split_at_mut(NAMES.len() * PART_WORDS);
    for (words, Operand { part, matrix_rows, .. }) in parts.chunks_mut(PART_WORDS).zip(operands) {
        let (rows, end) = (&part.rows, groups + part.rows.len().div_ceil(group_rows));
        words.copy_from_slice(&[
            part.start,
            part.row_bytes,
            rows.len(),
            rows.start,
            *matrix_rows,
            groups,
            end,
            0,
        ]);
        groups = end;
    }
    let (first, team) = (&operands[0], 4 * THREADS / group_rows);
    common[..5].copy_from_slice(&[
        first.columns,
        first.runs(),
        tokens,
        first.combine as usize,
        team,
    ]);
    (params, groups)
}

#[derive(Clone, Copy)]
enum Method {
    /// For this many tokens at a time.
    Matvec(usize),
    Matmul,
    Cooperative(Fragments),
}

impl Method {
    /// The `FORM` of `product/prepare.wgsl` that it reads, and the bytes in a run of that.
    fn form(self, operand: &Operand) -> (&'static str, usize) {
        match self {
            Self::Matvec(_) if !operand.is_dense() => ("BYTES", RUN + 16),
            Self::Matvec(_) | Self::Matmul => ("FLOATS", 4 * RUN),
            Self::Cooperative(_) => ("HALVES", 2 * RUN),
        }
    }

    /// The rows and the tokens of one workgroup.
    fn tile(self, runs: usize) -> [usize; 2] {
        match self {
            // A team of threads shares four rows, and is no larger than they can keep busy.
            Self::Matvec(tokens) => {
                let team = runs
                    .div_ceil(knob("RUNS", 1))
                    .next_power_of_two()
                    .clamp(16, knob("TEAM", THREADS));
                [4 * THREADS / team, tokens]
            }
            Self::Matmul => [THREADS, 64],
            Self::Cooperative(Fragments { side, .. }) => {
                [knob("TROWS", 8) * side, knob("TTOKENS", 8) * side]
            }
        }
    }

    /// The kernel's shared files, and those that each matrix gets.
    fn shader(self) -> (Shader, &'static [&'static str]) {
        let [rows, tokens] = self.tile(1);
        let (shader, files): (_, &[_]) = match self {
            Self::Matvec(_) => (
                Shader::new().count("TOKENS", tokens).file(wgsl!("product/matvec")),
                &[wgsl!("product/matvec_sums"), wgsl!("product/matvec_plain")],
            ),
            Self::Matmul => {
                (Shader::new().file(wgsl!("product/matmul")), &[wgsl!("product/matmul_tile")])
            }
            Self::Cooperative(Fragments { side, subgroup_size }) => {
                let (row_fragments, token_fragments) = (knob("RFRAG", 4), knob("TFRAG", 2));
                let subgroups = rows * tokens / (side * side * row_fragments * token_fragments);
                let threads = subgroups * subgroup_size;
                let fragment = |ty: &str| format!("coop_mat{side}x{side}<{ty}>");
                let shader =
                    Shader::with_threads("enable f16;\nenable wgpu_cooperative_matrix;\n", threads)
                        .alias("InputFragment", fragment("f16, A"))
                        .alias("WeightFragment", fragment("f16, B"))
                        .alias("SumFragment", fragment("f32, C"))
                        .count("FRAGMENT", side)
                        .count("SUBGROUPS", subgroups)
                        .count("ROW_FRAGMENTS", row_fragments)
                        .count("TOKEN_FRAGMENTS", token_fragments)
                        .count("DEPTH_FRAGMENTS", 2 * RUN / side)
                        .count("WEIGHT_LOADS", (2 * rows).div_ceil(threads))
                        .count("INPUT_LOADS", 8 * tokens / threads)
                        .count("LANE_SUMS", side * side / subgroup_size)
                        .file(wgsl!("product/cooperative"));
                (shader, &[wgsl!("product/cooperative_tile")])
            }
        };
        let shader = shader.count("TILE_ROWS", rows).count("TILE_TOKENS", tokens);
        (shader.file(wgsl!("reduce")).file(wgsl!("product/combine")), files)
    }
}

/// One dispatch of a product.
enum Stage {
    Prepare { dispatch: usize, params: [usize; 3] },
    Multiply { dispatch: usize, operands: Vec<Operand>, tile: [usize; 2], is_gated: bool },
}

impl Stage {
    fn launch(&self, tokens: usize, launches: &mut Launches) {
        match self {
            Self::Prepare { dispatch, params } => {
                // Each workgroup of a row measures all of it, which pays only while rows are few.
                let groups =
                    if tokens > MATVEC_TOKENS { 1 } else { (8 * params[1]).div_ceil(THREADS) };
                launches.push(*dispatch, [groups, tokens, 1], params);
            }
            Self::Multiply { dispatch, operands, tile, is_gated } => {
                let (mut params, mut groups) = product_params(operands, tokens, tile[0]);
                if *is_gated {
                    // Both matrices belong to every workgroup.
                    groups /= 2;
                    params[PART_WORDS + 5] = 0;
                }
                launches.push(*dispatch, [groups, tokens.div_ceil(tile[1]), 1], &params);
            }
        }
    }
}

impl Planner<'_, '_> {
    pub(super) fn operands(&mut self, matrix: &Matrix, output: BufferId) -> Result<Vec<Operand>> {
        let (ty, matrix_rows, columns) = (matrix.ty(), matrix.rows(), matrix.cols());
        let operand =
            |part| Operand { part, ty, matrix_rows, columns, output, combine: Combine::Replace };
        Ok((self.place)(matrix)?.into_iter().map(operand).collect())
    }

    pub(super) fn project(
        &mut self,
        input: BufferId,
        norm: Option<&Norm>,
        targets: &[(Matrix, BufferId)],
        accumulate: bool,
    ) -> Result<Step> {
        let mut operands = Vec::new();
        for (matrix, output) in targets {
            operands.extend(self.operands(matrix, *output)?);
        }
        if accumulate {
            operands.iter_mut().for_each(|operand| operand.combine = Combine::Add);
        }
        self.product(input, norm, &operands)
    }

    pub(super) fn gated_project(
        &mut self,
        input: BufferId,
        norm: Option<&Norm>,
        [gate, up]: [&Matrix; 2],
        output: BufferId,
    ) -> Result<Step> {
        let mut operands = self.operands(gate, output)?;
        let ups = self.operands(up, output)?.into_iter();
        operands.extend(ups.map(|operand| Operand { combine: Combine::Gate, ..operand }));
        self.product(input, norm, &operands)
    }

    fn product(
        &mut self,
        input: BufferId,
        norm: Option<&Norm>,
        operands: &[Operand],
    ) -> Result<Step> {
        let spec = self.program.buffers()[input.0];
        check_groups("rows in a product", spec.max_rows)?;
        let epsilon = norm.map_or(0.0, |norm| norm.epsilon);
        let norm = norm.map(|norm| {
            self.plan.norms.push(norm.weight.clone());
            self.plan.norms.len() - 1
        });
        let many = self.traits.fragments.map_or(Method::Matmul, Method::Cooperative);
        let mut routes = Vec::new();
        for (most, method) in
            [(1, Method::Matvec(1)), (MATVEC_TOKENS, Method::Matvec(4)), (usize::MAX, many)]
        {
            let (mut stages, mut prepared, mut rest) = (Vec::new(), None, operands);
            while let [first, ..] = rest {
                let (form, run_bytes) = method.form(first);
                if prepared.replace(form) != Some(form) {
                    let rows = most.min(spec.max_rows);
                    self.scratch(Scratch::Prepared, rows * first.runs() * run_bytes)?;
                    self.scratch(Scratch::Factors, 4 * rows)?;
                    let params = [first.columns, first.runs(), epsilon.to_bits() as usize];
                    stages
                        .push(Stage::Prepare { dispatch: self.prepare(input, norm, form), params });
                }
                let (stage, count) = self.multiply(method, rest)?;
                stages.push(stage);
                rest = &rest[count..];
            }
            routes.push((most, stages));
        }
        Ok(Box::new(move |tables, launches| {
            let tokens = used_rows(tables, spec.rows);
            if let Some((_, stages)) = routes.iter().find(|(most, _)| (1..=*most).contains(&tokens))
            {
                stages.iter().for_each(|stage| stage.launch(tokens, launches));
            }
        }))
    }

    fn prepare(&mut self, input: BufferId, norm: Option<usize>, form: &str) -> usize {
        let shader = Shader::new()
            .constant("FORM", form)
            .constant("HAS_NORM", norm.is_some())
            .file(wgsl!("reduce"))
            .file(wgsl!("product/prepare"));
        let bindings = named([
            ("input", Binding::Buffer(input)),
            ("norm", Binding::Norm(norm)),
            ("prepared", Binding::Scratch(Scratch::Prepared)),
            ("row_scales", Binding::Scratch(Scratch::Factors)),
        ]);
        let action = if norm.is_some() { "norm" } else { "prepare" };
        self.dispatch(format!("{action} {}", form.to_lowercase()), shader, bindings)
    }

    /// One dispatch for as many of the first operands as can share it, and how many that is.
    fn multiply(&mut self, method: Method, operands: &[Operand]) -> Result<(Stage, usize)> {
        let first = &operands[0];
        let tile = method.tile(first.runs());
        let is_gated = matches!((method, operands), (Method::Matvec(_), [gate, up])
            if (gate.combine, up.combine) == (Combine::Replace, Combine::Gate)
                && gate.part.rows == up.part.rows
                && gate.is_dense() == up.is_dense());
        let can_share = |shared: &[Operand]| {
            let (last, others) = (&shared[shared.len() - 1], &shared[..shared.len() - 1]);
            last.is_dense() == first.is_dense()
                && others.iter().all(|other| other.output != last.output)
                && product_params(shared, 0, tile[0]).1 <= MAX_GROUPS
        };
        let sharing = (1..=operands.len().min(NAMES.len()))
            .take_while(|&count| can_share(&operands[..count]));
        let operands = &operands[..if is_gated { 2 } else { sharing.count() }];

        let (shader, files) = method.shader();
        let mut shader = Operand::shader(shader, operands)?;
        let mut bindings = named([
            ("prepared", Binding::Scratch(Scratch::Prepared)),
            ("row_scales", Binding::Scratch(Scratch::Factors)),
        ]);
        let mut label = match method {
            Method::Matvec(_) => "matvec".to_owned(),
            Method::Matmul | Method::Cooperative(_) => "matmul".to_owned(),
        };
        for (name, operand) in NAMES.into_iter().zip(operands) {
            let files = if is_gated { &files[..1] } else { files };
            shader =
                files.iter().fold(shader.each(name), |shader, file| shader.file_as(name, file));
            if !is_gated || name == NAMES[0] {
                shader = shader.file_as(name, wgsl!("product/output"));
            }
            bindings
                .push((format!("{name}_weights"), Binding::Weights(operand.part.buffer.clone())));
            bindings.push((format!("{name}_output"), Binding::Buffer(operand.output)));
            label += &format!(" {} {}x{}", operand.ty, operand.part.rows.len(), operand.columns);
        }
        let main = if is_gated { wgsl!("product/matvec_gated") } else { wgsl!("product/main") };
        let dispatch = self.dispatch(label, shader.file(main), bindings);
        Ok((
            Stage::Multiply { dispatch, operands: operands.to_vec(), tile, is_gated },
            operands.len(),
        ))
    }
}
