//! The experts of a few tokens, in three kernels: the router's product, gate and up, and down. Each
//! token has blocks of its own.

use bytemuck::{Pod, Zeroable};
use kvern_formats::WeightType;

use super::{ExpertsOp, Router, Stack};
use crate::kernel::Kernel;
use crate::plan::Step;
use crate::plan::product::matvec::{self, Block, Job, MOST_TOKENS};
use crate::plan::product::{Finish, Formats, Pass, with_finish};

/// The warps of the kernel for f32 routers, four for each column tile that it reads at once.
const LOGIT_WARPS: usize = 8;
/// The most times that it does so.
const LOGIT_TURNS: usize = 8;
/// The most warps in a block of the gate and up products, and of the down products.
const UP_WARPS: usize = 20;
const DOWN_WARPS: usize = 24;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Logits {
    tiles: [u64; 2],
    logits: [u64; 2],
    bias: u64,
    input: u64,
    norm: u64,
    epsilon: f32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpertsUp {
    router: Router,
    stacks: [Stack; 2],
    grids: [u64; 2],
    input: u64,
    norm: u64,
    hidden: u64,
    hidden_pitch: u32,
    slot_pitch: u32,
    block_turns: u32,
    epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpertsDown {
    router: Router,
    stacks: [Stack; 2],
    grids: [u64; 2],
    hidden: u64,
    stream: u64,
    hidden_pitch: u32,
    slot_pitch: u32,
}

/// The passes of one launch of gate and up: that of the routed experts, the shared one's, or both.
type UpPasses<'a> = [Option<&'a Pass>; 2];

impl ExpertsOp<'_> {
    /// The distance between two slots' hidden values. Kernels load eight at a time.
    fn slot_pitch(&self) -> usize {
        self.routed.hidden().next_multiple_of(8)
    }

    /// The distance between two tokens' hidden values.
    fn hidden_pitch(&self) -> usize {
        self.used() * self.slot_pitch() + self.shared_hidden().next_multiple_of(8)
    }

    /// The shared expert runs beside the others if its matrices are read in the same way.
    fn up_launches(&self) -> Vec<UpPasses<'_>> {
        let routed = self.routed.up.iter();
        let shared = self.shared.as_ref().map_or(&[][..], |bank| &bank.up);
        if shared.len() == routed.len() {
            return routed
                .zip(shared)
                .map(|(routed, shared)| [Some(routed), Some(shared)])
                .collect();
        }
        let shared = shared.iter().map(|pass| [None, Some(pass)]);
        routed.map(|pass| [Some(pass), None]).chain(shared).collect()
    }

    fn down_job(&self) -> Job<'_> {
        let routed = &self.routed.down.source;
        let shared = self.shared.as_ref().map(|bank| &bank.down.source);
        Job {
            formats: Formats::new(routed, shared),
            tokens: 1,
            column_tiles: self.used() * routed.column_tiles()
                + shared.map_or(0, |source| source.column_tiles()),
            has_norm: false,
        }
    }
}

fn up_job(passes: UpPasses<'_>) -> Job<'_> {
    let [routed, shared] = passes.map(|pass| pass.map(|pass| &pass.source));
    let first = routed.or(shared).expect("a launch has a pass");
    Job {
        formats: Formats::new(first, shared),
        tokens: 1,
        column_tiles: first.column_tiles(),
        has_norm: true,
    }
}

/// The sizes of the experts' logits, of the shared one's, of the hidden values, and of what a
/// router's matvec reads.
pub(super) fn work(op: &ExpertsOp) -> [usize; 4] {
    let [logits, shared_logits, hidden] =
        [op.mixture.experts(), 1, op.hidden_pitch()].map(|values| 4 * MOST_TOKENS * values);
    [logits, shared_logits, hidden, matvec::work(op.mixture.width())]
}

impl Step<'_> {
    /// Whether these kernels can take a step.
    pub(super) fn are_few(&self, op: &ExpertsOp, tokens: usize) -> bool {
        let mut jobs = op.up_launches().into_iter().map(up_job).chain([op.down_job()]);
        tokens <= MOST_TOKENS
            && self.fits_matvec(&self.router_products(op, [0; 2]))
            && jobs.all(|job| job.fits(self.traits))
    }

    pub(super) fn few_experts(&mut self, op: &ExpertsOp, tokens: usize) {
        let [logits, shared_logits, hidden, rounded] = self.work(work(op));
        self.logits(op, tokens, [logits, shared_logits], rounded);
        self.meet_absent_experts(op, [logits, shared_logits]);
        let router = self.router(op, [logits, shared_logits]);
        for passes in op.up_launches() {
            self.experts_up(op, tokens, passes, router, hidden);
        }
        self.experts_down(op, tokens, router, hidden);
    }

    /// GGUF files keep their routers in f32, for which there is a kernel. Others take the matvec.
    fn logits(&mut self, op: &ExpertsOp, tokens: usize, logits: [u64; 2], rounded: u64) {
        let router = &op.routers[0].source;
        let turns = router.column_tiles().div_ceil(LOGIT_WARPS / 4);
        let are_f32 = op.routers.iter().all(|pass| pass.source.ty() == WeightType::F32);
        if !are_f32 || turns > LOGIT_TURNS || !router.cols().is_multiple_of(2) {
            return self.matvec(&self.router_products(op, logits), rounded);
        }
        let shared = op.routers.get(1);
        let parameters = Logits {
            tiles: [self.tiles(router), shared.map_or(0, |pass| self.tiles(&pass.source))],
            logits,
            bias: self.floats(router.stack.bias()),
            input: self.buffer(op.op.stream),
            norm: self.floats(&op.op.norm.weight),
            epsilon: op.op.norm.epsilon,
            padding: 0,
        };
        let kernel = Kernel::new("logits", LOGIT_WARPS)
            .with_blocks(4)
            .with("experts", router.rows())
            .with("cols", router.cols())
            .with("turns", turns);
        let blocks = 8 * router.row_tiles() + usize::from(shared.is_some());
        self.push(kernel.launch([blocks, tokens, 1], 16 * LOGIT_WARPS, parameters));
    }

    fn experts_up(
        &mut self,
        op: &ExpertsOp,
        tokens: usize,
        passes: UpPasses,
        router: Router,
        hidden: u64,
    ) {
        let [slot_tiles, shared_tiles] =
            passes.map(|pass| pass.map_or(0, |pass| pass.source.row_tiles()));
        let token_blocks = |turns| (op.used() * slot_tiles + shared_tiles).div_ceil(turns);
        let job = up_job(passes);
        let block = Block::new(job, self.traits, UP_WARPS, |turns| tokens * token_blocks(turns));
        let parameters = ExpertsUp {
            router,
            stacks: passes
                .map(|pass| pass.map_or(Zeroable::zeroed(), |pass| self.stack(op, &pass.source))),
            grids: self.grids(job.formats),
            input: self.buffer(op.op.stream),
            norm: self.floats(&op.op.norm.weight),
            hidden,
            hidden_pitch: op.hidden_pitch() as u32,
            slot_pitch: op.slot_pitch() as u32,
            block_turns: block.turns as u32,
            epsilon: op.op.norm.epsilon,
        };
        let passes: Vec<&Pass> = passes.into_iter().flatten().collect();
        let kernel = op
            .with_router(block.kernel("experts_up"))
            .with("cols", op.mixture.width())
            .with("slot_tiles", slot_tiles);
        let kernel =
            with_finish(kernel, passes[0].finish, op.gate, passes.iter().map(|pass| &pass.source));
        self.push(kernel.launch(
            [token_blocks(block.turns), tokens, 1],
            block.shared_bytes,
            parameters,
        ));
    }

    fn experts_down(&mut self, op: &ExpertsOp, tokens: usize, router: Router, hidden: u64) {
        let routed = &op.routed.down.source;
        let shared = op.shared.as_ref().map(|bank| &bank.down.source);
        let job = op.down_job();
        let token_blocks = |turns| routed.row_tiles().div_ceil(turns);
        let warps = job.column_tiles.clamp(8, DOWN_WARPS);
        let block = Block::new(job, self.traits, warps, |turns| tokens * token_blocks(turns));
        let parameters = ExpertsDown {
            router,
            stacks: [Some(routed), shared]
                .map(|source| source.map_or(Zeroable::zeroed(), |source| self.stack(op, source))),
            grids: self.grids(job.formats),
            hidden,
            stream: self.buffer(op.op.target()),
            hidden_pitch: op.hidden_pitch() as u32,
            slot_pitch: op.slot_pitch() as u32,
        };
        let kernel = op
            .with_router(block.kernel("experts_down"))
            .with("routed_tiles", routed.column_tiles())
            .with("routed_cols", routed.cols())
            .with("shared_tiles", shared.map_or(0, |source| source.column_tiles()))
            .with("shared_cols", op.shared_hidden());
        let finish = if op.op.output.is_some() { Finish::Store } else { Finish::Add };
        let kernel = with_finish(kernel, finish, op.gate, [routed]);
        self.push(kernel.launch(
            [token_blocks(block.turns), tokens, 1],
            block.shared_bytes,
            parameters,
        ));
    }
}
