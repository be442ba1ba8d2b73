//! A mixture of experts. The router's choices never leave the device, so each grid depends only on
//! the number of tokens, and a workgroup looks up which expert it works for.
//!
//! A few tokens take a matvec for each of their experts. Many are sorted by expert, and take
//! grouped matmuls.

mod few;
mod many;
mod routing;
mod stack;

use std::slice;

use kvern_formats::{Mixture, WeightType};
use kvern_ops::{Experts, Result};

use self::stack::Stack;
use super::{Binding, Bindings, Planner, Scratch, Step, check_groups, named};
use crate::shader::{Shader, wgsl};

/// Until each expert has about this many tokens, reading its weights once for each token beats a
/// mostly empty tile.
const MATVEC_TOKENS_PER_EXPERT: usize = 4;
/// The matvecs read a shared expert once for each token too, which bounds them.
const MOST_MATVEC_TOKENS: usize = 128;
/// The size of a `Route` of `experts/routes.wgsl`.
const ROUTE_BYTES: usize = 8;

/// Experts that are alike: the routed ones, or the shared one.
struct Bank {
    /// In shaders, the bank's own name and those of its three stacks.
    names: [&'static str; 4],
    gate: Stack,
    up: Stack,
    down: Stack,
    experts: usize,
    /// Which of each token's routes lead here.
    first_slot: usize,
    slots: usize,
}

/// What all the kernels of one op share.
struct Block<'a> {
    op: &'a Experts,
    /// The routed experts, and then any shared one.
    banks: Vec<Bank>,
    /// The routes of one token.
    slots: usize,
    bindings: Bindings,
}

impl Block<'_> {
    /// Adds `experts/routes.wgsl`.
    fn shader(&self, shader: Shader) -> Shader {
        shader.count("SLOTS", self.slots).file(wgsl!("experts/routes"))
    }
}

/// The types of the gate and up matrices, which are what multiply a token's input.
pub(super) fn first_types(mixture: &Mixture) -> impl Iterator<Item = WeightType> {
    let shared = mixture.shared.iter().flat_map(|shared| [shared.gate.ty(), shared.up.ty()]);
    [mixture.gate.ty(), mixture.up.ty()].into_iter().chain(shared)
}

impl Planner<'_, '_> {
    pub(super) fn experts(&mut self, op: &Experts) -> Result<Step> {
        let spec = self.program.buffers()[op.stream.0];
        check_groups("rows in a mixture", spec.max_rows)?;
        let block = self.block(op, spec.max_rows)?;
        let input = self.input(op.stream, Some(&op.norm));

        let crowded = MATVEC_TOKENS_PER_EXPERT * op.mixture.experts() / op.mixture.router.used;
        let most_few = crowded.min(MOST_MATVEC_TOKENS).min(spec.max_rows);
        let few = self.few_tokens(&block, &input, most_few)?;
        let many = (spec.max_rows > most_few)
            .then(|| self.many_tokens(&block, &input, spec.max_rows))
            .transpose()?;
        Ok(Box::new(move |tables, launches| match (tables.rows(spec.rows), &many) {
            (0, _) => {}
            (tokens, Some(many)) if tokens > most_few => many.launch(tokens, launches),
            (tokens, _) => few.launch(tokens, launches),
        }))
    }

    fn block<'a>(&mut self, op: &'a Experts, tokens: usize) -> Result<Block<'a>> {
        let mixture = &*op.mixture;
        let used = mixture.router.used;
        let mut facts = Vec::new();
        let [gate, up, down] = [&mixture.gate, &mixture.up, &mixture.down]
            .map(|stack| self.stack(stack.matrices(), stack.bias(), &mut facts));
        let mut banks = vec![Bank {
            names: ["routed", "routed_gate", "routed_up", "routed_down"],
            gate: gate?,
            up: up?,
            down: down?,
            experts: mixture.experts(),
            first_slot: 0,
            slots: used,
        }];
        if let Some(shared) = &mixture.shared {
            let [gate, up, down] = [&shared.gate, &shared.up, &shared.down]
                .map(|matrix| self.stack(slice::from_ref(matrix), None, &mut facts));
            banks.push(Bank {
                names: ["shared", "shared_gate", "shared_up", "shared_down"],
                gate: gate?,
                up: up?,
                down: down?,
                experts: 1,
                first_slot: used,
                slots: 1,
            });
        }
        let slots = banks.iter().map(|bank| bank.slots).sum();
        let bindings = named([
            ("stream", Binding::Buffer(op.target())),
            ("facts", Binding::Constants(self.constants(&facts.into()))),
            ("routes", self.scratch(Scratch::Routes, tokens * slots * ROUTE_BYTES)?),
        ]);
        Ok(Block { op, banks, slots, bindings })
    }
}
