//! The ops that only move rows.

use kvern_formats::Matrix;
use kvern_ops::{BufferId, Result};

use super::operand::{Operand, PartParams};
use super::{Binding, Planner, Step, named};
use crate::shader::{Shader, THREADS, wgsl};

impl Planner<'_, '_> {
    pub(super) fn embed(&mut self, table: &Matrix, output: BufferId) -> Result<Step> {
        let mut parts = Vec::new();
        for operand in self.operands(table, output)? {
            let shader = Operand::shader(Shader::new(), [&operand])?.file(wgsl!("weights/embed"));
            let bindings = named([
                ("first_weights", Binding::Weights(operand.part.buffer.clone())),
                ("output", Binding::Buffer(output)),
            ]);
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

    pub(super) fn select_rows(&mut self, input: BufferId, output: BufferId) -> Step {
        let width = self.program.buffers()[input.0].width;
        let bindings =
            named([("input", Binding::Buffer(input)), ("output", Binding::Buffer(output))]);
        let dispatch =
            self.dispatch("select rows", Shader::new().file(wgsl!("select_rows")), bindings);
        Box::new(move |tables, launches| {
            let grid = [width.div_ceil(THREADS), tables.outputs.len, 1];
            launches.push(dispatch, grid, &[width, tables.outputs.start]);
        })
    }
}
