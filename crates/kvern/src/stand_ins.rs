//! For tests: GPUs whose memory and limits can be set, and a mixture of any size.

use std::sync::Arc;

use kvern_formats::{Matrix, MatrixStack, Mixture, Router, WeightType};
use kvern_ops::{Backend, Error, Executor, Experts, Op, Program, Reference, Result};

use crate::{Device, DeviceInfo, DeviceKind, Model, ModelFiles};

pub struct Card {
    info: DeviceInfo,
    /// It refuses experts in a program of larger steps.
    pub most_tokens: usize,
    pub shares_experts: bool,
}

impl Card {
    pub fn new(name: &str, memory_bytes: u64) -> Self {
        let mut info = DeviceInfo::new(name, "a stand-in", DeviceKind::DiscreteGpu);
        info.memory_bytes = Some(memory_bytes);
        Self { info, most_tokens: usize::MAX, shares_experts: true }
    }
}

impl Backend for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, program: &Program, op: &Op) -> Result<()> {
        let Op::Experts(Experts { offload, .. }) = op else { return Ok(()) };
        if program.limits().tokens > self.most_tokens || offload.is_some() && !self.shares_experts {
            return Err(Error::Unsupported("not such experts".into()));
        }
        Ok(())
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        program.buffer_bytes()
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Executor>> {
        Reference::default().load(program)
    }
}

pub fn device(cards: impl IntoIterator<Item = Card>) -> Device {
    let gpus = cards.into_iter().map(|card| Arc::new(card) as Arc<dyn Backend>);
    Device::with_backends(Arc::new(Reference::default()), gpus.collect())
}

pub fn tiny_files() -> ModelFiles {
    ModelFiles::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/tiny-llama/hf")).unwrap()
}

/// The tiny Llama's first layer, with copies of its feed-forward block for experts.
pub fn mixture(experts: usize, used: usize) -> Model {
    let mut model = tiny_files().model().unwrap();
    model.layers.truncate(1);
    model.trained_context = 8192;
    let zeros = vec![0; 4 * experts * model.width];
    let router = Matrix::new(WeightType::F32, experts, model.width, zeros.into()).unwrap();
    let block = &mut model.layers[0].feed_forward;
    let stack = |matrix: &Matrix| MatrixStack::new(vec![matrix.clone(); experts]).unwrap();
    let stacks = [&block.gate, &block.up, &block.down].map(stack);
    block.experts = Some(Mixture::new(Router::new(router, used), stacks));
    model
}
