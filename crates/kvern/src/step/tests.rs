//! The choice of a step and the check of the fit, on a stand-in for a GPU whose memory and limits a test can set.

use std::sync::Arc;

use kvern_formats::{Matrix, MatrixStack, Router, WeightType};
use kvern_ops::{Backend, Executor, Op, Program, Reference};

use super::*;
use crate::{DeviceInfo, Engine, EngineOptions, Error, ModelFiles, Session, plan};

struct Card {
    info: DeviceInfo,
    /// It refuses experts in a program of larger steps.
    most_tokens: usize,
}

impl Backend for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, program: &Program, op: &Op) -> kvern_ops::Result<()> {
        if op.kind() == OpKind::Experts && program.limits().tokens > self.most_tokens {
            return Err(kvern_ops::Error::Unsupported("too many tokens".into()));
        }
        Ok(())
    }

    fn scratch_bytes(&self, program: &Program) -> u64 {
        program.buffer_bytes()
    }

    fn load(&self, program: &Program) -> kvern_ops::Result<Box<dyn Executor>> {
        Reference::default().load(program)
    }
}

fn card(memory_bytes: u64, most_tokens: usize) -> Device {
    let mut info = DeviceInfo::new("Test0", "a stand-in", DeviceKind::DiscreteGpu);
    info.memory_bytes = Some(memory_bytes);
    Device::with_backends(
        Arc::new(Reference::default()),
        Some(Arc::new(Card { info, most_tokens })),
    )
}

fn large_card() -> Device {
    card(1 << 40, usize::MAX)
}

fn tiny_files() -> ModelFiles {
    ModelFiles::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/tiny-llama/hf")).unwrap()
}

/// The tiny Llama's first layer, with copies of its feed-forward block for experts.
fn mixture(experts: usize, used: usize) -> Model {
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

fn step(model: &Model, device: &Device, change: impl FnOnce(&mut SessionOptions)) -> usize {
    let mut options = SessionOptions::default();
    change(&mut options);
    Session::new(model, device, &options).unwrap().step_tokens()
}

#[test]
fn a_mixture_on_a_gpu_takes_a_step_that_fills_its_experts() {
    for (experts, used, expected) in
        [(8, 8, 2048), (128, 8, 2048), (160, 8, 4096), (256, 8, 4096), (512, 2, 4096)]
    {
        assert_eq!(step(&mixture(experts, used), &large_card(), |_| {}), expected, "{experts}");
    }
}

#[test]
fn dense_models_and_experts_on_the_cpu_keep_the_usual_step() {
    let model = mixture(256, 8);
    let cpu = Device::with_backends(Arc::new(Reference::default()), None);
    assert_eq!(step(&tiny_files().model().unwrap(), &large_card(), |_| {}), 512);
    assert_eq!(step(&model, &cpu, |_| {}), 512);
    assert_eq!(step(&model, &large_card(), |options| options.gpu_layers = Some(1)), 512);
    assert_eq!(step(&model, &large_card(), |options| options.cpu_ops = vec![OpKind::Experts]), 512);
}

#[test]
fn the_callers_sizes_are_obeyed() {
    let model = mixture(256, 8);
    let device = large_card();
    for tokens in [64, 1000, 8192] {
        assert_eq!(step(&model, &device, |options| options.step_tokens = tokens), tokens);
    }
    for (limit, expected) in [(0, 512), (1000, 1000)] {
        assert_eq!(step(&model, &device, |options| options.mixture_step_tokens = limit), expected);
    }
    assert_eq!(step(&model, &device, |options| options.step_outputs = options.step_tokens), 512);
}

#[test]
fn a_step_shrinks_to_suit_the_card_and_the_plan_agrees() {
    let model = mixture(256, 8);
    assert_eq!(step(&model, &card(1 << 40, 3000), |_| {}), 2048);

    let options = SessionOptions { context: Some(8192), ..SessionOptions::default() };
    let needed = |step_tokens| {
        let exact = SessionOptions { step_tokens, mixture_step_tokens: 0, ..options.clone() };
        let memory = plan(&model, &large_card(), &exact).unwrap().memory;
        memory.weights + memory.cache + memory.scratch
    };
    for expected in [512, 1024, 2048, 4096] {
        let extra = needed(expected) - needed(512);
        let device = card(needed(512) + 2 * extra + 2, usize::MAX);
        let session = Session::new(&model, &device, &options).unwrap();
        assert_eq!(session.step_tokens(), expected);
        assert_eq!(
            plan(&model, &device, &options).unwrap().memory.scratch,
            session.memory().scratch
        );
    }
    assert!(Session::new(&model, &card(needed(512), usize::MAX), &options).is_ok());
    let refused = Session::new(&model, &card(needed(512) - 1, usize::MAX), &options);
    assert!(matches!(refused, Err(Error::DoesNotFit(_))));
}

fn engine(model: &Model, device: &Device, slots: usize) -> crate::Result<Engine> {
    let sizes = EngineOptions { slots, pool_tokens: Some(8192) };
    Engine::new(
        model,
        tiny_files().tokenizer().unwrap(),
        device,
        &SessionOptions::default(),
        &sizes,
    )
}

#[test]
fn an_engine_with_several_slots_takes_larger_steps() {
    let model = tiny_files().model().unwrap();
    let steps =
        [1, 2].map(|slots| engine(&model, &large_card(), slots).unwrap().session().step_tokens());
    assert_eq!(steps, [512, 2048]);
}

#[test]
fn the_plan_and_the_fit_check_count_every_slot() {
    for family in ["qwen3", "gemma3", "qwen35"] {
        let path =
            format!("{}/../../testdata/families/{family}/model.gguf", env!("CARGO_MANIFEST_DIR"));
        let model = ModelFiles::open(path).unwrap().model().unwrap();
        let sizes = EngineOptions { slots: 16, pool_tokens: Some(8192) };
        let options = SessionOptions { mixture_step_tokens: 0, ..SessionOptions::default() };
        let planned = Engine::plan(&model, &large_card(), &options, &sizes).unwrap().memory;
        let needed = planned.weights + planned.cache + planned.scratch;

        let mut fitting = engine(&model, &card(needed, usize::MAX), 16).unwrap();
        fitting.warm_up().unwrap();
        assert_eq!(fitting.session().memory(), planned, "{family}");

        let small = card(needed - 1, usize::MAX);
        let Err(Error::DoesNotFit(shortage)) = engine(&model, &small, 16) else {
            panic!("{family} fits")
        };
        assert_eq!((shortage.slots, shortage.fitting_slots), (16, Some(15)));
        assert!(engine(&model, &small, 15).is_ok());
    }
}
