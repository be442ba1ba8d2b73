//! A mixture of experts: what the kernels for a few tokens and for many have in common.
//!
//! The router is a plain product. Every grid after it follows from the step's size alone, so a step
//! is one graph whichever experts its tokens choose.

mod few;
mod offloaded;
mod sorted;
mod together;

use bytemuck::{Pod, Zeroable};
use kvern_formats::{MatrixStack, Mixture, RoutingRule};
use kvern_ops::{Error, Experts, Program, Result};

pub(crate) use self::offloaded::routed_sources;
use super::product::{Finish, Gate, Operands, Output, Pass};
use super::{Needs, Step};
use crate::kernel::{Kernel, WARP};
use crate::source::{Source, stack_of};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Router {
    logits: u64,
    shared_logits: u64,
    choice_bias: u64,
    expert_scales: u64,
    places: u64,
    scale: f32,
    resident: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Stack {
    tiles: u64,
    expert_bytes: u64,
    places: u64,
    absent: u64,
    absent_bytes: u64,
    output: Output,
    row_tiles: u32,
    resident: u32,
}

/// The matrices of the routed experts, or of the shared one.
struct Bank {
    /// Those of the gate and up matrices.
    up: Vec<Pass>,
    down: Pass,
}

impl Bank {
    fn new([gate, up, down]: [MatrixStack; 3]) -> Result<Self> {
        let down = Pass { source: Source::new(down, None)?, finish: Finish::Store };
        Ok(Self { up: Pass::gated(gate, up)?, down })
    }

    /// That of the down products, and then the others.
    fn sources(&self) -> Vec<Source> {
        [&self.down].into_iter().chain(&self.up).map(|pass| pass.source.clone()).collect()
    }

    fn hidden(&self) -> usize {
        self.down.source.cols()
    }
}

/// An op, in the kernels' terms.
pub(super) struct ExpertsOp<'a> {
    op: &'a Experts,
    mixture: &'a Mixture,
    gate: Gate,
    /// For [`RoutingRule::Sigmoid`], its scale.
    sigmoid_scale: Option<f32>,
    /// The router, and then any that weighs the shared expert.
    routers: Vec<Pass>,
    routed: Bank,
    shared: Option<Bank>,
}

impl<'a> ExpertsOp<'a> {
    pub fn new(op: &'a Experts) -> Result<Self> {
        let mixture = &*op.mixture;
        let sigmoid_scale = match &mixture.router.rule {
            RoutingRule::Softmax => None,
            RoutingRule::Sigmoid { scale, .. } => Some(*scale),
            _ => return Err(Error::Unsupported("there is no CUDA kernel for this router".into())),
        };
        let mut routers =
            vec![Source::of_matrix(&mixture.router.matrix, mixture.router.bias.as_ref())?];
        let mut shared = None;
        if let Some(expert) = &mixture.shared {
            let stacks = [stack_of(&expert.gate)?, stack_of(&expert.up)?, stack_of(&expert.down)?];
            shared = Some(Bank::new(stacks)?);
            if let Some(router) = &expert.router {
                routers.push(Source::of_matrix(router, None)?);
            }
        }
        Ok(Self {
            op,
            mixture,
            gate: Gate::of(mixture.gating)?,
            sigmoid_scale,
            routers: routers
                .into_iter()
                .map(|source| Pass { source, finish: Finish::Store })
                .collect(),
            routed: Bank::new([&mixture.gate, &mixture.up, &mixture.down].map(Clone::clone))?,
            shared,
        })
    }

    fn used(&self) -> usize {
        self.mixture.router.used
    }

    /// The experts that a token uses, with any shared one.
    fn slots(&self) -> usize {
        self.used() + usize::from(self.shared.is_some())
    }

    fn shared_hidden(&self) -> usize {
        self.shared.as_ref().map_or(0, Bank::hidden)
    }

    /// Gives a kernel what `router.cuh` depends on.
    fn with_router(&self, kernel: Kernel) -> Kernel {
        kernel
            .with("experts", self.mixture.experts())
            .with("lane_experts", self.mixture.experts().div_ceil(WARP))
            .with("used", self.used())
            .with("has_shared", self.shared.is_some())
            .with("is_sigmoid", self.sigmoid_scale.is_some())
            .with("has_expert_scales", self.mixture.router.expert_scales.is_some())
            .with("has_places", self.op.offload.is_some())
    }
}

impl Needs {
    fn add_bank(&mut self, bank: &Bank) -> Result<()> {
        self.add_passes(&bank.up)?;
        self.add_passes([&bank.down])
    }

    pub(super) fn add_experts(&mut self, program: &Program, op: &ExpertsOp) -> Result<()> {
        self.add_floats([&op.op.norm.weight].into_iter().chain(op.mixture.router.choice_bias()));
        self.add_floats(&op.mixture.router.expert_scales);
        self.add_passes(&op.routers)?;
        let tokens = program.buffer(op.op.stream)?.max_rows;
        let held_sources = self.sources.len();
        self.add_bank(&op.routed)?;
        if op.op.offload.is_some() {
            // Each executor has places of its own for some of these.
            self.sources.truncate(held_sources);
            self.offload.add(op.op, &op.routed.sources(), tokens);
        }
        op.shared.iter().try_for_each(|bank| self.add_bank(bank))?;
        self.add_work(few::work(op));
        self.add_work(sorted::Sizes::new(op, tokens).work(self.traits));
        Ok(())
    }
}

impl Step<'_> {
    pub(super) fn experts(&mut self, op: &ExpertsOp) {
        let tokens = self.rows(op.op.stream);
        if tokens == 0 {
            return;
        }
        if self.are_few(op, tokens) {
            self.few_experts(op, tokens);
        } else {
            self.sorted_experts(op, tokens);
        }
        self.add_host_results(op);
    }

    /// The products that give the logits at these addresses: the experts', and the shared one's.
    fn router_products<'a>(&self, op: &ExpertsOp<'a>, logits: [u64; 2]) -> Operands<'a> {
        Operands {
            input: self.buffer(op.op.stream),
            tokens: self.rows(op.op.stream),
            norm: Some(&op.op.norm),
            gate: op.gate,
            passes: op.routers.iter().cloned().zip(logits).collect(),
        }
    }

    fn router(&self, op: &ExpertsOp, [logits, shared_logits]: [u64; 2]) -> Router {
        let (places, resident) = self.places_for_router(op);
        Router {
            logits,
            shared_logits: if op.routers.len() > 1 { shared_logits } else { 0 },
            choice_bias: self.floats(op.mixture.router.choice_bias()),
            expert_scales: self.floats(&op.mixture.router.expert_scales),
            places,
            scale: op.sigmoid_scale.unwrap_or(1.0),
            resident,
        }
    }

    fn stack(&self, op: &ExpertsOp, source: &Source) -> Stack {
        let stack = Stack {
            expert_bytes: source.expert_bytes() as u64,
            output: self.output(source, op.gate),
            row_tiles: source.row_tiles() as u32,
            ..Zeroable::zeroed()
        };
        self.with_places(op, source, stack)
            .unwrap_or_else(|| Stack { tiles: self.tiles(source), ..stack })
    }
}
