//! The ops in which each row stands alone, and which multiply by no matrix.

use std::slice;

use kvern_formats::{Activation, RopePairing};
use kvern_ops::{
    BufferId, Columns, Elementwise, Embed, Normalize, Result, Rotate, StreamAction, Streams, TopK,
};

use super::operand::PartParams;
use super::{Binding, Planner, Step, check_groups, index_of, named};
use crate::shader::{Shader, THREADS, wgsl};
use crate::weights::RUN;

impl Planner<'_, '_> {
    pub(super) fn embed(&mut self, op: &Embed) -> Result<Step> {
        let mut parts = Vec::new();
        for operand in self.operands(&op.table, Binding::Buffer(op.output))? {
            let shader = Shader::new().float("SCALE", op.scale).file(wgsl!("weights/embed"));
            let (shader, mut bindings) = self.reading(shader, slice::from_ref(&operand), 0)?;
            bindings.extend(named([("output", Binding::Buffer(op.output))]));
            let groups = operand.runs().div_ceil(THREADS);
            parts.push((
                self.dispatch("embed", shader, bindings),
                groups,
                PartParams::new(&[operand], 1, false),
            ));
        }
        Ok(Box::new(move |tables, launches| {
            for &(dispatch, groups, params) in &parts {
                launches.push(
                    dispatch,
                    [groups, tables.tokens, 1],
                    &params.with_tokens(tables.tokens),
                );
            }
        }))
    }

    pub(super) fn normalize(&mut self, op: &Normalize) -> Result<Step> {
        let (spec, run) = (self.program.buffers()[op.output.0], op.run_len());
        check_groups("rows in a norm", spec.max_rows)?;
        check_groups("norms in a row", spec.width / run)?;
        let handover = self.handover(op.output, run.is_multiple_of(RUN))?;
        let mut bindings = named([
            ("input", Binding::Buffer(op.input)),
            ("norm", Binding::Constants(self.constants(&op.norm.weight))),
            ("output", Binding::Buffer(op.output)),
        ]);
        bindings.extend(handover.bindings());
        let shader = Shader::new()
            .constant("ACCUMULATES", op.accumulate)
            .count("WEIGHT_RUNS", op.runs)
            .file(wgsl!("reduce"));
        let shader = handover.shader(shader, THREADS).file(wgsl!("rows/normalize"));
        let dispatch = self.dispatch(format!("norm {run}"), shader, bindings);
        let epsilon = op.norm.epsilon.to_bits() as usize;
        Ok(Box::new(move |tables, launches| {
            let rows = tables.rows(spec.rows);
            let sharing = if rows == 1 { run.div_ceil(THREADS) } else { 1 };
            let grid = [sharing, spec.width / run, rows];
            launches.push(dispatch, grid, &[spec.width, run, epsilon, rows]);
        }))
    }

    pub(super) fn elementwise(&mut self, op: &Elementwise) -> Result<Step> {
        let [input, spec] = [op.input, op.output].map(|id| self.program.buffers()[id.0]);
        check_groups("rows in an elementwise op", spec.max_rows)?;
        let handover = self.handover(op.output, spec.width.is_multiple_of(RUN))?;
        let mut bindings = named([
            ("input", Binding::Buffer(op.input)),
            ("factor", op.factor.map_or(Binding::Nothing, Binding::Buffer)),
            ("addend", op.addend.map_or(Binding::Nothing, Binding::Buffer)),
            ("output", Binding::Buffer(op.output)),
        ]);
        bindings.extend(handover.bindings());
        let shader = (Shader::new().activation(op.activation)?)
            .float("SCALE", op.scale)
            .constant("HAS_FACTOR", op.factor.is_some())
            .constant("HAS_ADDEND", op.addend.is_some());
        let shader = handover.shader(shader, THREADS).file(wgsl!("rows/elementwise"));
        let dispatch = self.dispatch("elementwise", shader, bindings);
        let Columns { offset, run, step, repeats, .. } =
            op.columns.unwrap_or(Columns::range(0, spec.width));
        Ok(Box::new(move |tables, launches| {
            let rows = tables.rows(spec.rows);
            let params = [spec.width, input.width, offset, run, step, repeats, rows];
            launches.push(dispatch, [spec.width.div_ceil(THREADS), rows, 1], &params);
        }))
    }

    pub(super) fn rotate(&mut self, op: &Rotate) -> Result<Step> {
        let spec = self.program.buffers()[op.input.0];
        check_groups("rows in a RoPE", spec.max_rows)?;
        let rope_index = index_of(&mut self.plan.ropes, op.rope.clone(), PartialEq::eq);
        let temperature = op.temperature_or_neutral();
        let shader = Shader::new()
            .count("HEAD_SIZE", op.head_size)
            .count("PAIRS", op.rope.pairs())
            .constant("ADJACENT", op.rope.pairing() == RopePairing::Adjacent)
            .float("STRENGTH", temperature.strength)
            .count("PERIOD", temperature.period)
            .file(wgsl!("rows/rotate"));
        let bindings =
            named([("input", Binding::Buffer(op.input)), ("output", Binding::Buffer(op.output))]);
        let dispatch = self.dispatch("rope", shader, bindings);
        Ok(Box::new(move |tables, launches| {
            let params = [spec.width, tables.turns[rope_index], tables.positions];
            launches.push(dispatch, [spec.width.div_ceil(THREADS), tables.tokens, 1], &params);
        }))
    }

    pub(super) fn streams(&mut self, op: &Streams) -> Result<Step> {
        let spec = self.program.buffers()[op.row.0];
        let [count, width] = op.shape(self.program);
        check_groups("rows of streams", spec.max_rows)?;
        check_groups("streams", count)?;
        let spreads = op.action == StreamAction::Spread;
        let shader = (Shader::new().activation(Activation::Sigmoid)?)
            .count("COUNT", count)
            .count("WIDTH", width)
            .constant("READS", op.action == StreamAction::Read)
            .constant("SPREADS", spreads)
            .float("LEAST_MATCH", Streams::LEAST_MATCH)
            .file(wgsl!("reduce"))
            .file(wgsl!("rows/streams"));
        let buffers = [("streams", op.streams), ("gates", op.gates), ("row", op.row)];
        let bindings = named(buffers.map(|(name, id)| (name, Binding::Buffer(id))));
        let dispatch = self.dispatch("streams", shader, bindings);
        let groups = if spreads { count } else { width.div_ceil(THREADS) };
        Ok(Box::new(move |tables, launches| {
            launches.push(dispatch, [groups, tables.rows(spec.rows), 1], &[]);
        }))
    }

    pub(super) fn top_k(&mut self, op: &TopK) -> Result<Step> {
        let spec = self.program.buffers()[op.input.0];
        check_groups("rows in a top-k", spec.max_rows)?;
        let bindings =
            named([("input", Binding::Buffer(op.input)), ("output", Binding::Buffer(op.output))]);
        // With twice as many threads as values are kept, the threshold is the median of their best.
        let shader = Shader::new().with_threads(2 * TopK::MAX_COUNT).count("COUNT", op.count);
        let shader = shader.file(wgsl!("reduce")).file(wgsl!("rows/top_k"));
        let dispatch = self.dispatch("top-k", shader, bindings);
        Ok(Box::new(move |tables, launches| {
            launches.push(dispatch, [tables.rows(spec.rows), 1, 1], &[spec.width]);
        }))
    }

    pub(super) fn select_rows(&mut self, input: BufferId, output: BufferId) -> Step {
        let width = self.program.buffers()[input.0].width;
        let bindings =
            named([("input", Binding::Buffer(input)), ("output", Binding::Buffer(output))]);
        let dispatch =
            self.dispatch("select rows", Shader::new().file(wgsl!("rows/select")), bindings);
        Box::new(move |tables, launches| {
            let grid = [width.div_ceil(THREADS), tables.outputs.len, 1];
            launches.push(dispatch, grid, &[width, tables.outputs.start]);
        })
    }
}
