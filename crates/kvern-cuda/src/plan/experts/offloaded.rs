//! What a mixture's launches gain when its experts lie in RAM. `crate::offload` has the host's part.

use bytemuck::{Pod, Zeroable};
use kvern_ops::{Experts, Result};

use super::{ExpertsOp, Router, Stack};
use crate::kernel::Kernel;
use crate::offload::{Layer, Offloaded, Pause, is_streamed};
use crate::plan::Step;
use crate::source::Source;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HandOver {
    router: Router,
    stream: u64,
    choices: u64,
    rows: u64,
}

/// What the tiles of an op's routed experts are made from.
pub(crate) fn routed_sources(op: &Experts) -> Result<Vec<Source>> {
    Ok(ExpertsOp::new(op)?.routed.sources())
}

impl<'a> Step<'a> {
    /// The op that is being planned, if its experts lie in RAM.
    fn offloaded(&self) -> Option<(&'a Offloaded, &'a Layer)> {
        let offloaded = self.memory.offloaded.as_ref()?;
        Some((offloaded, offloaded.layer(self.first_op + self.index)?))
    }

    /// The same, if the CPU computes the absent ones in this step.
    fn shared_with_host(&self, op: &ExpertsOp) -> Option<(&'a Offloaded, &'a Layer)> {
        self.offloaded().filter(|_| !is_streamed(op.mixture, self.rows(op.op.stream)))
    }

    /// [`Router::places`] and [`Router::resident`].
    pub(super) fn places_for_router(&self, op: &ExpertsOp) -> (u64, u32) {
        let found = self.shared_with_host(op);
        found.map_or((0, 0), |(_, layer)| (layer.places.address(), layer.resident() as u32))
    }

    /// A stack with its addresses, if its source lies in RAM.
    pub(super) fn with_places(
        &self,
        op: &ExpertsOp,
        source: &Source,
        stack: Stack,
    ) -> Option<Stack> {
        let (offloaded, layer) = self.offloaded()?;
        let part = layer.parts.iter().position(|(own, _)| own.id() == source.id())?;
        let tiles = layer.parts[part].1.address();
        let (absent, absent_bytes) = match self.shared_with_host(op) {
            Some(_) => (tiles, 0),
            None => (offloaded.streamed_tiles(part), stack.expert_bytes),
        };
        let (places, resident) = (layer.places.address(), layer.resident() as u32);
        Some(Stack { tiles, places, absent, absent_bytes, resident, ..stack })
    }

    /// Follows the router's product. The absent experts come to the card, or their tokens go to the host.
    pub(super) fn meet_absent_experts(&mut self, op: &ExpertsOp, logits: [u64; 2]) {
        let Some((offloaded, _)) = self.shared_with_host(op) else {
            if self.offloaded().is_some() {
                self.pause(Pause::Stream { op: self.first_op + self.index });
            }
            return;
        };
        let [choices, rows, _] = offloaded.exchange_addresses;
        let router = Router { places: 0, ..self.router(op, logits) };
        let parameters = HandOver { router, stream: self.buffer(op.op.stream), choices, rows };
        let kernel = op.with_router(Kernel::new("hand_over", 16)).with("width", op.mixture.width());
        self.push(kernel.launch([self.rows(op.op.stream), 1, 1], 0, parameters));
        self.pause(Pause::HandOver);
    }

    /// Follows the card's own experts.
    pub(super) fn add_host_results(&mut self, op: &ExpertsOp) {
        let Some((offloaded, _)) = self.shared_with_host(op) else { return };
        let [.., results] = offloaded.exchange_addresses;
        self.pause(Pause::Compute {
            op: self.first_op + self.index,
            tokens: self.rows(op.op.stream),
        });
        self.add_rows(results, op.op.target());
    }
}
