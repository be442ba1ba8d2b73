//! Models on the emulated Metal adapter, and what happens when it misbehaves.
//!
//! These are ignored unless asked for, since they need `emulator/run`. `.ci/metal` runs them.
#![cfg(target_os = "linux")]

mod faults;
mod lost_work;

use std::path::{Path, PathBuf};

use kvern::{
    CacheType, Device, DeviceChoice, Generator, ModelFiles, Result, Sampler, SamplerOptions,
    Session, SessionOptions,
};
use kvern_wgpu::emulator;

fn metal() -> Device {
    let device = Device::open(&DeviceChoice::Named("Metal0".into()), Some(1));
    device.expect("these tests need crates/kvern-wgpu/emulator/run")
}

fn cpu() -> Device {
    Device::open(&DeviceChoice::Cpu, Some(1)).unwrap()
}

fn family(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../testdata/families/{name}/model.gguf"))
}

fn session(name: &str, device: &Device, ty: CacheType) -> Result<Session> {
    let mut options = SessionOptions::default();
    (options.key_type, options.value_type, options.context) = (ty, ty, Some(512));
    Session::new(&ModelFiles::open(family(name))?.model()?, device, &options)
}

fn generator(name: &str, device: &Device, ty: CacheType) -> Result<Generator> {
    let mut greedy = SamplerOptions::default();
    greedy.temperature = 0.0;
    let tokenizer = ModelFiles::open(family(name))?.tokenizer()?;
    Generator::new(session(name, device, ty)?, tokenizer, Sampler::new(greedy)?)
}

fn prompt(length: u32) -> Vec<u32> {
    Vec::from_iter((0..length).map(|position| 40 + position * 7 % 80))
}

/// Twelve tokens, which cross the end of a page.
fn text(generator: &mut Generator) -> Result<String> {
    let mut generation = generator.complete(&prompt(122), Some(12))?;
    let mut text = String::new();
    while let Some(piece) = generation.next_text()? {
        text += piece;
    }
    assert_eq!(generation.summary().generated_tokens, 12);
    Ok(text)
}

#[test]
#[ignore = "needs the Metal emulator"]
fn a_model_generates_the_cpus_text() -> Result<()> {
    for ty in [CacheType::F16, CacheType::Kv4] {
        let mut on_metal = generator("qwen3", &metal(), ty)?;
        assert_eq!(on_metal.session().placement().fallbacks, []);
        assert_eq!(text(&mut on_metal)?, text(&mut generator("qwen3", &cpu(), ty)?)?, "{ty}");
    }
    Ok(())
}

#[test]
#[ignore = "needs the Metal emulator"]
fn the_stack_of_an_iphones_background_thread_is_enough() {
    let work = || text(&mut generator("qwen3", &metal(), CacheType::Kv4).unwrap()).unwrap();
    let thread = std::thread::Builder::new().stack_size(512 << 10).spawn(work);
    assert!(!thread.unwrap().join().unwrap().is_empty());
}

#[test]
#[ignore = "needs the Metal emulator"]
fn a_model_past_the_working_set_goes_to_the_cpu() {
    emulator::pose_as_hardware("any");
    emulator::set_working_set(1 << 20);
    let session = session("qwen3", &metal(), CacheType::Kv4).unwrap();
    assert_eq!(session.placement().gpu_layers, 0);
}
