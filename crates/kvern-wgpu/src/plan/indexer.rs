//! The indexer of sparse attention: its keys are stored, and then each pass scores some tokens'
//! blocks and lists the best.

use kvern_ops::{Indexer, Region, Result};

use super::{Binding, Planner, Scratch, Step, named};
use crate::shader::{Shader, THREADS, wgsl};

/// The tokens that a workgroup scores together.
const SCORED_TOKENS: usize = 4;
/// One for each value of a byte.
const LISTING_THREADS: usize = 256;

impl Planner<'_, '_> {
    pub(super) fn indexer(&mut self, op: &Indexer) -> Result<Step> {
        let [heads, size, budget] = op.shape(self.program);
        let bindings = named([
            ("queries", Binding::Buffer(op.query)),
            ("keys", Binding::Buffer(op.key)),
            ("turns", Binding::Constants(self.constants(&op.turns))),
            ("stored", Binding::Cache(op.cache, Region::Keys)),
            ("scores", self.scratch(Scratch::Partials, 4 * op.score_room)?),
            ("lists", Binding::Buffer(op.output)),
        ]);
        let shader = Shader::new()
            .count("HEADS", heads)
            .count("SIZE", size)
            .count("PAIRS", op.turns.len() / 2)
            .count("BUDGET", budget)
            .file(wgsl!("indexer/pass"));
        let [store, score, list] = [
            ("store keys", shader.clone().file(wgsl!("indexer/store"))),
            ("score blocks", shader.clone().file(wgsl!("indexer/score"))),
            ("list blocks", shader.with_threads(LISTING_THREADS).file(wgsl!("indexer/list"))),
        ]
        .map(|(label, shader)| self.dispatch(label, shader, bindings.clone()));

        let op = op.clone();
        Ok(Box::new(move |tables, launches| {
            let [stride, pass_tokens] =
                op.passes(tables.short.deepest.max(tables.long.deepest) + 1);
            let params = |first, end| [tables.positions, tables.token_tables, first, end, stride];
            launches.push(store, [tables.tokens, 1, 1], &params(0, tables.tokens));
            for first in (0..tables.tokens).step_by(pass_tokens) {
                let count = pass_tokens.min(tables.tokens - first);
                let params = params(first, first + count);
                if stride > budget {
                    let grid = [stride.div_ceil(THREADS), count.div_ceil(SCORED_TOKENS), 1];
                    let flops = 2 * (count * stride) as u64 * (heads * size) as u64;
                    launches.push_costing(flops, score, grid, &params);
                }
                launches.push(list, [count, 1, 1], &params);
            }
        }))
    }
}
