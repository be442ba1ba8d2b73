//! A GPU that declines the ops that it has got wrong, so that they go to the CPU.

use std::sync::Arc;

use kvern_ops::model_check::Mismatch;
use kvern_ops::{Backend, DeviceInfo, Error, Executor, Op, Program, Result};

pub(super) struct Restricted {
    gpu: Arc<dyn Backend>,
    wrong: Vec<Mismatch>,
}

impl Restricted {
    pub fn new(gpu: Arc<dyn Backend>, wrong: Vec<Mismatch>) -> Self {
        Self { gpu, wrong }
    }
}

impl Backend for Restricted {
    fn info(&self) -> &DeviceInfo {
        self.gpu.info()
    }

    fn supports(&self, program: &Program, op: &Op) -> Result<()> {
        if self.wrong.iter().any(|mismatch| mismatch.op == op.kind()) {
            return Err(Error::Unsupported(format!("{} gets it wrong", self.info().name)));
        }
        self.gpu.supports(program, op)
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        self.gpu.scratch_bytes(program)
    }

    fn available_bytes(&self, program: &Program) -> Option<u64> {
        self.gpu.available_bytes(program)
    }

    fn load(&self, program: &Program) -> Result<Box<dyn Executor>> {
        self.gpu.load(program)
    }
}
