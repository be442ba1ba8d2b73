//! The experts of a few tokens: the router's product, gate and up, and down. Here each token has
//! blocks of its own. `together.rs` has the kernels that read an expert once for all of them.

use bytemuck::{Pod, Zeroable};
use kvern_formats::WeightType;

use super::together::Together;
use super::{ExpertsOp, Router, Stack};
use crate::kernel::Kernel;
use crate::plan::Step;
use crate::plan::product::matvec::{self, Block, Job, MOST_TOKENS};
use crate::plan::product::{Finish, Formats, Pass, with_finish};
use crate::source::Source;
use crate::tiles::TILE_COLUMNS;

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
pub(super) struct Up {
    router: Router,
    stacks: [Stack; 2],
    grids: [u64; 2],
    hidden: u64,
    hidden_pitch: u32,
    slot_pitch: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpertsUp {
    up: Up,
    input: u64,
    norm: u64,
    block_turns: u32,
    epsilon: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Down {
    router: Router,
    stacks: [Stack; 2],
    grids: [u64; 2],
    hidden: u64,
    stream: u64,
    hidden_pitch: u32,
    slot_pitch: u32,
}

/// The passes of one launch of gate and up: that of the routed experts, the shared one's, or both.
pub(super) type UpPasses<'a> = [Option<&'a Pass>; 2];

impl ExpertsOp<'_> {
    /// The distance between two slots' hidden values. Kernels load eight at a time.
    fn slot_pitch(&self) -> usize {
        self.routed.hidden().next_multiple_of(8)
    }

    /// The distance between two tokens' hidden values.
    fn hidden_pitch(&self) -> usize {
        self.used() * self.slot_pitch() + self.shared_hidden().next_multiple_of(8)
    }

    /// GGUF files keep their routers in f32, for which there is a kernel. This is how many turns it
    /// takes, or `None` for other routers, which take the matvec.
    fn logit_turns(&self) -> Option<usize> {
        let router = &self.routers[0].source;
        let turns = router.column_tiles().div_ceil(LOGIT_WARPS / 4);
        let are_f32 = self.routers.iter().all(|pass| pass.source.ty() == WeightType::F32);
        (are_f32 && turns <= LOGIT_TURNS && router.cols().is_multiple_of(2)).then_some(turns)
    }

    /// The shared expert runs beside the others if its matrices are read in the same way.
    pub(super) fn up_launches(&self) -> Vec<UpPasses<'_>> {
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

    /// The routed experts' down matrices, and the shared one's.
    fn down_sources(&self) -> (&Source, Option<&Source>) {
        (&self.routed.down.source, self.shared.as_ref().map(|bank| &bank.down.source))
    }

    /// That of one token.
    pub(super) fn down_job(&self) -> Job<'_> {
        let (routed, shared) = self.down_sources();
        Job {
            formats: Formats::new(routed, shared),
            tokens: 1,
            column_tiles: self.used() * routed.column_tiles()
                + shared.map_or(0, |source| source.column_tiles()),
            has_norm: false,
            is_of_experts: true,
        }
    }

    /// Gives a kernel what `up.cuh` depends on.
    pub(super) fn with_up(&self, kernel: Kernel, passes: UpPasses) -> Kernel {
        let kernel = self
            .with_router(kernel)
            .with("cols", self.mixture.width())
            .with("slot_tiles", passes[0].map_or(0, |pass| pass.source.row_tiles()));
        let passes: Vec<&Pass> = passes.into_iter().flatten().collect();
        with_finish(kernel, passes[0].finish, self.gate, passes.iter().map(|pass| &pass.source))
    }

    /// The same for `down.cuh`.
    pub(super) fn with_down(&self, kernel: Kernel) -> Kernel {
        let (routed, shared) = self.down_sources();
        let kernel = self
            .with_router(kernel)
            .with("routed_tiles", routed.column_tiles())
            .with("routed_cols", routed.cols())
            .with("shared_tiles", shared.map_or(0, |source| source.column_tiles()))
            .with("shared_cols", self.shared_hidden());
        let finish = if self.op.output.is_some() { Finish::Store } else { Finish::Add };
        with_finish(kernel, finish, self.gate, [routed])
    }
}

/// That of one token.
pub(super) fn up_job(passes: UpPasses<'_>) -> Job<'_> {
    let [routed, shared] = passes.map(|pass| pass.map(|pass| &pass.source));
    let first = routed.or(shared).expect("a launch has a pass");
    Job {
        formats: Formats::new(first, shared),
        tokens: 1,
        column_tiles: first.column_tiles(),
        has_norm: true,
        is_of_experts: true,
    }
}

/// The sizes of the experts' logits, of the shared one's, of the hidden values, and of the rounded
/// activations: first the op's input, and then the hidden values.
pub(super) fn work(op: &ExpertsOp) -> [usize; 4] {
    let [logits, shared_logits, hidden] =
        [op.mixture.experts(), 1, op.hidden_pitch()].map(|values| 4 * MOST_TOKENS * values);
    let rounded_cols = op.mixture.width().max(TILE_COLUMNS * op.down_job().column_tiles);
    [logits, shared_logits, hidden, matvec::work(rounded_cols)]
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
        let logits = [logits, shared_logits];
        let (products, together) =
            (self.router_products(op, logits), Together::of(op, tokens, self.traits));
        match op.logit_turns() {
            Some(turns) => {
                if together.is_some() {
                    self.round_tiles(&products, rounded);
                }
                self.logits(op, tokens, logits, turns);
            }
            None => self.matvec(&products, rounded),
        }
        self.meet_absent_experts(op, logits);

        let router = self.router(op, logits);
        for passes in op.up_launches() {
            let up = self.up_parameters(op, passes, router, hidden);
            match &together {
                Some(together) => self.push(together.up(passes, up, rounded)),
                None => self.experts_up(op, tokens, passes, up),
            }
        }
        let down = self.down_parameters(op, router, hidden);
        match &together {
            Some(together) => together.down(down, rounded).into_iter().for_each(|it| self.push(it)),
            None => self.experts_down(op, tokens, down),
        }
    }

    fn logits(&mut self, op: &ExpertsOp, tokens: usize, logits: [u64; 2], turns: usize) {
        let router = &op.routers[0].source;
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

    fn up_parameters(&self, op: &ExpertsOp, passes: UpPasses, router: Router, hidden: u64) -> Up {
        Up {
            router,
            stacks: passes
                .map(|pass| pass.map_or(Zeroable::zeroed(), |pass| self.stack(op, &pass.source))),
            grids: self.grids(up_job(passes).formats),
            hidden,
            hidden_pitch: op.hidden_pitch() as u32,
            slot_pitch: op.slot_pitch() as u32,
        }
    }

    fn down_parameters(&self, op: &ExpertsOp, router: Router, hidden: u64) -> Down {
        let (routed, shared) = op.down_sources();
        Down {
            router,
            stacks: [Some(routed), shared]
                .map(|source| source.map_or(Zeroable::zeroed(), |source| self.stack(op, source))),
            grids: self.grids(op.down_job().formats),
            hidden,
            stream: self.buffer(op.op.target()),
            hidden_pitch: op.hidden_pitch() as u32,
            slot_pitch: op.slot_pitch() as u32,
        }
    }

    fn experts_up(&mut self, op: &ExpertsOp, tokens: usize, passes: UpPasses, up: Up) {
        let [slot_tiles, shared_tiles] =
            passes.map(|pass| pass.map_or(0, |pass| pass.source.row_tiles()));
        let token_blocks = |turns| (op.used() * slot_tiles + shared_tiles).div_ceil(turns);
        let block =
            Block::new(up_job(passes), self.traits, UP_WARPS, |turns| tokens * token_blocks(turns));
        let parameters = ExpertsUp {
            up,
            input: self.buffer(op.op.stream),
            norm: self.floats(&op.op.norm.weight),
            block_turns: block.turns as u32,
            epsilon: op.op.norm.epsilon,
        };
        let kernel = op.with_up(block.rings.kernel("experts_up"), passes);
        let grid = [token_blocks(block.turns), tokens, 1];
        self.push(kernel.launch(grid, block.shared_bytes, parameters));
    }

    fn experts_down(&mut self, op: &ExpertsOp, tokens: usize, down: Down) {
        let job = op.down_job();
        let token_blocks = |turns| op.routed.down.source.row_tiles().div_ceil(turns);
        let warps = job.column_tiles.clamp(8, DOWN_WARPS);
        let block = Block::new(job, self.traits, warps, |turns| tokens * token_blocks(turns));
        let kernel = op.with_down(block.rings.kernel("experts_down"));
        self.push(kernel.launch([token_blocks(block.turns), tokens, 1], block.shared_bytes, down));
    }
}
