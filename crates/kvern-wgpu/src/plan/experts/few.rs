//! A mixture for a few tokens, in four dispatches: the router, the choice, every gate and up matvec,
//! and every down matvec. The shared expert goes along with the routed ones.

use kvern_ops::Result;

use super::routing::{Routing, logit_recipe};
use super::stack::{STACK_WORDS, StackPart};
use super::{Bank, Block, first_types};
use crate::kernel::PARAMETER_WORDS;
use crate::plan::handover::Handover;
use crate::plan::launches::product_flops;
use crate::plan::method::{Form, Method, RUN_TEAMS, Recipe, handing_team, matvec, run_file};
use crate::plan::operand::epsilon_word;
use crate::plan::prepare::{Input, Prepare};
use crate::plan::unpack::input_vectors;
use crate::plan::{Binding, Bindings, Launches, Planner, Scratch, check_groups, named};
use crate::shader::wgsl;
use crate::traits::Traits;
use crate::weights::RUN;

/// One dispatch over the slots of every token.
struct Matvec {
    dispatch: usize,
    groups: usize,
    /// Those that one token reads.
    weights: usize,
    /// The shader's `Params`, which end with the tokens and an epsilon.
    params: Vec<usize>,
}

pub(super) struct FewTokens {
    prepares: Vec<Prepare>,
    routing: Routing,
    matvecs: Vec<Matvec>,
}

impl FewTokens {
    pub fn launch(&self, tokens: usize, launches: &mut Launches) {
        self.prepares.iter().for_each(|prepare| prepare.launch(tokens, launches));
        self.routing.launch(tokens, launches);
        for Matvec { dispatch, groups, weights, params } in &self.matvecs {
            let mut words = [0; PARAMETER_WORDS];
            words[..params.len()].copy_from_slice(params);
            words[params.len() - 2] = tokens;
            let flops = tokens as u64 * product_flops(*weights, 1);
            launches.push_costing(flops, *dispatch, [*groups, tokens, 1], &words[..params.len()]);
        }
    }
}

/// What tells the kernel of gates and ups from that of downs.
struct Kind {
    label: &'static str,
    main: &'static str,
    /// The file that each bank gets.
    bank: &'static str,
    /// The stacks that its parameters have room for.
    stacks: usize,
    /// Those of a workgroup's four rows.
    team: usize,
    epsilon: Option<f32>,
    /// Whether it adds to what its output holds.
    accumulates: bool,
    bindings: Bindings,
}

impl Bank {
    /// The workgroups that make one token's hidden values.
    fn hidden_groups(&self) -> usize {
        self.slots * self.down.runs()
    }

    /// Each pair of a gate's part and an up's part that have an expert in common.
    fn first_parts(&self) -> Vec<[StackPart<'_>; 2]> {
        let mut pairs = Vec::new();
        for gate in &self.gate.parts {
            for up in &self.up.parts {
                if gate.matrices.start < up.matrices.end && up.matrices.start < gate.matrices.end {
                    pairs.push([
                        StackPart { name: self.names[1], stack: &self.gate, part: gate },
                        StackPart { name: self.names[2], stack: &self.up, part: up },
                    ]);
                }
            }
        }
        pairs
    }

    fn down_parts(&self) -> Vec<[StackPart<'_>; 1]> {
        let named = |part| [StackPart { name: self.names[3], stack: &self.down, part }];
        self.down.parts.iter().map(named).collect()
    }
}

impl Block<'_> {
    /// The vectors between the hidden values of one slot and those of the next.
    fn hidden_pitch(&self, traits: Traits) -> usize {
        let vectors = |bank: &Bank| bank.down.runs() * input_vectors(bank.down.ty, traits);
        self.banks.iter().map(vectors).max().unwrap_or(0)
    }

    /// The parts that each dispatch reads. A stack that takes several bindings takes a dispatch for
    /// each, and the last of those also has the shared expert.
    fn dispatches<const N: usize>(
        &self,
        parts: fn(&Bank) -> Vec<[StackPart<'_>; N]>,
    ) -> Vec<Vec<[StackPart<'_>; N]>> {
        let mut all: Vec<_> = parts(&self.banks[0]).into_iter().map(|part| vec![part]).collect();
        if let Some(last) = all.last_mut() {
            last.extend(self.banks[1..].iter().flat_map(parts));
        }
        all
    }
}

impl Planner<'_, '_> {
    /// For up to `tokens` tokens.
    pub(super) fn few_tokens(
        &mut self,
        block: &Block,
        input: &Input,
        tokens: usize,
    ) -> Result<FewTokens> {
        let method = Method::Matvec(1);
        let mut prepares = Vec::new();
        for form in [Form::Handed, Form::Floats] {
            if first_types(&block.op.mixture).any(|ty| method.form(ty) == form) {
                prepares.push(self.prepare(input, method, form, tokens)?);
            }
        }
        let routing = self.routing(block, input, tokens, || logit_recipe(input))?;
        let pitch = block.hidden_pitch(self.traits);
        self.scratch(Scratch::Hidden, 16 * tokens * block.slots * pitch)?;
        let mut matvecs = self.hidden_matvecs(block, input)?;
        matvecs.extend(self.down_matvecs(block)?);
        Ok(FewTokens { prepares, routing, matvecs })
    }

    fn hidden_matvecs(&mut self, block: &Block, input: &Input) -> Result<Vec<Matvec>> {
        let all_groups = block.banks.iter().map(Bank::hidden_groups).sum();
        check_groups("runs of 32 hidden values for a token", all_groups)?;
        let kind = Kind {
            label: "expert gates",
            main: wgsl!("experts/hidden"),
            bank: wgsl!("experts/hidden_bank"),
            stacks: 4,
            team: handing_team(RUN * all_groups, input.runs()),
            epsilon: input.epsilon(),
            accumulates: false,
            bindings: input.bindings(),
        };
        let handover = Handover::new(Scratch::Hidden, None, self.traits);
        let dispatches = block.dispatches(Bank::first_parts).into_iter().map(|parts| {
            let groups = block.banks[..parts.len()].iter().map(Bank::hidden_groups).sum();
            self.expert_matvec(block, &kind, &parts, groups, handover)
        });
        dispatches.collect()
    }

    fn down_matvecs(&mut self, block: &Block) -> Result<Vec<Matvec>> {
        let width = block.op.mixture.width();
        check_groups("runs of 32 columns in a mixture", width.div_ceil(RUN))?;
        let hidden = Binding::Scratch(Scratch::Hidden);
        let kind = |index| Kind {
            label: "expert downs",
            main: wgsl!("experts/down"),
            bank: wgsl!("experts/down_bank"),
            stacks: 2,
            team: handing_team(width, block.banks[0].hidden_groups()),
            epsilon: None,
            accumulates: index > 0 || block.op.output.is_none(),
            bindings: named([("prepared", hidden.clone()), ("rounded", hidden.clone())]),
        };
        let last_handover = self.handover(block.op.target(), width.is_multiple_of(RUN))?;
        let all = block.dispatches(Bank::down_parts);
        let dispatches = all.iter().enumerate().map(|(index, parts)| {
            let handover = if index + 1 == all.len() { last_handover } else { Handover::NONE };
            self.expert_matvec(block, &kind(index), parts, width.div_ceil(RUN), handover)
        });
        dispatches.collect()
    }

    /// `parts` has those of each bank that the dispatch works for.
    fn expert_matvec<const N: usize>(
        &mut self,
        block: &Block,
        kind: &Kind,
        parts: &[[StackPart; N]],
        groups: usize,
        handover: Handover,
    ) -> Result<Matvec> {
        let team = kind.team.min(1 << (self.traits.wide_threads / RUN_TEAMS).ilog2());
        let Recipe { shader, files, spare_bytes, .. } =
            matvec(1, team, RUN_TEAMS * team, &handover);
        let mut shader = (block.shader(shader).gating(block.op.mixture.gating)?)
            .count("HIDDEN_PITCH", block.hidden_pitch(self.traits))
            .constant("ACCUMULATES", kind.accumulates)
            .file(kind.main);
        let mut first_group = 0;
        for bank in &block.banks[..parts.len()] {
            let name = bank.names[0];
            shader = shader
                .count(format_args!("{name}_FIRST_GROUP"), first_group)
                .count(format_args!("{name}_FIRST_SLOT"), bank.first_slot)
                .count(format_args!("{name}_SLOTS"), bank.slots)
                .count(format_args!("{name}_HIDDEN_RUNS"), bank.down.runs())
                .constant(format_args!("{name}_HANDS_FLOATS"), bank.down.ty.dense().is_some())
                .each(name)
                .file_as(name, kind.bank);
            first_group += bank.hidden_groups();
        }
        let banks = block.banks[..parts.len()].iter();
        let weights = banks.map(|bank| N * bank.slots * bank.down.rows * bank.down.columns).sum();
        let (parts, traits) = (parts.as_flattened(), self.traits);
        let files = |ty| vec![files[0], run_file(ty, traits)];
        let (shader, mut bindings) = self.reading_stacks(shader, files, parts, spare_bytes)?;
        bindings.extend([&block.bindings, &kind.bindings].into_iter().flatten().cloned());
        bindings.extend(handover.bindings());

        let mut params: Vec<_> = parts.iter().flat_map(StackPart::params).collect();
        params.resize(kind.stacks * STACK_WORDS, 0);
        params.extend([0, epsilon_word(kind.epsilon)]);
        let label = parts.iter().fold(kind.label.to_owned(), |label, part| label + &part.label());
        Ok(Matvec { dispatch: self.dispatch(label, shader, bindings), groups, weights, params })
    }
}
