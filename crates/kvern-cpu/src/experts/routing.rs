//! Choosing each token's experts, and sorting the tokens by expert.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use kvern_formats::{Activation, Mixture};
use kvern_ops::ExpertChoice;

use crate::arena::{Arena, Disjoint};
use crate::isa::Isa;
use crate::matmul::{Activations, Linear, TOKEN_CHUNK, chunk_len};
use crate::team::Team;

/// Fewer logits than this are searched sooner than another thread could be told of them.
const LOGITS_WORTH_SHARING: usize = 2048;

/// At most [`TOKEN_CHUNK`] consecutive assignments, all to one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    pub expert: usize,
    pub first: usize,
    pub len: usize,
}

impl Group {
    pub fn assignments(&self) -> Range<usize> {
        self.first..self.first + self.len
    }
}

/// Pairs of a token and an expert, in the order of the experts and then of the tokens.
pub struct Assignments<'a> {
    pub tokens: &'a mut [u32],
    pub weights: &'a mut [f32],
    /// The first `group_count` cover the assignments. An expert that has no tokens has no group.
    groups: &'a mut [Group],
    group_count: usize,
}

impl<'a> Assignments<'a> {
    /// Room for `count` assignments among this many experts.
    pub fn new(arena: &mut Arena<'a>, count: usize, experts: usize) -> Self {
        Self {
            tokens: arena.take(count),
            weights: arena.take(count),
            groups: arena.take(experts.min(count) + count / TOKEN_CHUNK),
            group_count: 0,
        }
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups[..self.group_count]
    }

    /// Cuts all the assignments of one expert into groups.
    fn add_groups(&mut self, expert: usize, assignments: Range<usize>) {
        let chunk_len = chunk_len(assignments.len());
        for first in assignments.clone().step_by(chunk_len) {
            let len = chunk_len.min(assignments.end - first);
            self.groups[self.group_count] = Group { expert, first, len };
            self.group_count += 1;
        }
    }

    /// Gives every token to the shared expert, with the weight from its router if it has one.
    pub fn share<S: Isa>(
        &mut self,
        team: &mut Team<'_, S>,
        router: Option<Linear<'_>>,
        input: &Activations<'_>,
    ) {
        self.tokens.iter_mut().zip(0..).for_each(|(token, index)| *token = index);
        if let Some(router) = router {
            input.project(team, router, self.weights, false);
            self.weights.iter_mut().for_each(|weight| *weight = Activation::Sigmoid.apply(*weight));
        } else {
            self.weights.fill(1.0);
        }
        self.add_groups(0, 0..self.tokens.len());
    }
}

/// The router's working memory.
pub struct Routing<'a> {
    /// `[tokens, experts]`
    logits: &'a mut [f32],
    /// `[tokens, used]`
    choices: &'a mut [ExpertChoice],
    /// `[experts]`: each expert's number of tokens, and later the place of its next assignment.
    cursors: &'a mut [usize],
}

impl<'a> Routing<'a> {
    pub fn new(arena: &mut Arena<'a>, mixture: &Mixture, tokens: usize) -> Self {
        Self {
            logits: arena.take(tokens * mixture.experts()),
            choices: arena.take(tokens * mixture.router.used),
            cursors: arena.take(mixture.experts()),
        }
    }

    /// Fills `assignments` with the router's choices for each token of `input`.
    pub fn route<S: Isa>(
        &mut self,
        team: &mut Team<'_, S>,
        mixture: &Mixture,
        input: &Activations<'_>,
        assignments: &mut Assignments<'_>,
    ) {
        let router = &mixture.router;
        let linear = Linear { matrix: &router.matrix, bias: router.bias.as_deref() };
        input.project(team, linear, self.logits, false);

        let experts = mixture.experts();
        let logits = &*self.logits;
        let choices = Disjoint::new(self.choices);
        let is_worth_sharing = logits.len() >= LOGITS_WORTH_SHARING;
        team.for_each_if(is_worth_sharing, logits.len() / experts, |_, token| {
            let chosen = &mut [(0, 0.0); Mixture::MAX_USED][..router.used];
            router.choose(&logits[token * experts..][..experts], chosen);
            // SAFETY: each item takes its own token's row.
            let choices = unsafe { choices.part(token * router.used, router.used) };
            for (choice, &(expert, weight)) in choices.iter_mut().zip(&*chosen) {
                *choice = ExpertChoice { expert: expert as u32, weight };
            }
        });
        self.sort(router.used, assignments);
    }

    /// Fills `assignments` with choices that another device has made.
    pub fn take(
        &mut self,
        choices: &[ExpertChoice],
        used: usize,
        assignments: &mut Assignments<'_>,
    ) {
        self.choices.copy_from_slice(choices);
        self.sort(used, assignments);
    }

    /// A counting sort of the choices, by expert.
    fn sort(&mut self, used: usize, assignments: &mut Assignments<'_>) {
        self.cursors.fill(0);
        let is_here = |choice: &&ExpertChoice| choice.expert != ExpertChoice::ELSEWHERE;
        self.choices
            .iter()
            .filter(is_here)
            .for_each(|choice| self.cursors[choice.expert as usize] += 1);
        let mut first = 0;
        for (expert, cursor) in self.cursors.iter_mut().enumerate() {
            let count = std::mem::replace(cursor, first);
            if count > 0 {
                assignments.add_groups(expert, first..first + count);
            }
            first += count;
        }
        for (token, choices) in (0..).zip(self.choices.chunks_exact(used)) {
            for choice in choices.iter().filter(is_here) {
                let cursor = &mut self.cursors[choice.expert as usize];
                assignments.tokens[*cursor] = token;
                assignments.weights[*cursor] = choice.weight;
                *cursor += 1;
            }
        }
    }
}
