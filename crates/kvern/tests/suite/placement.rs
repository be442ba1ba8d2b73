//! However the work is divided between the CPU and the GPU, the answer is the same.

use kvern::CacheType::{self, *};
use kvern::{CachePlacement, Device, DeviceChoice, DeviceKind, OpKind, Session, SessionOptions};

use crate::generation::greedy_text;
use crate::support::*;

fn check_logits(session: &mut Session, what: impl std::fmt::Debug) {
    let (tokens, logits) = expected();
    let sequence = session.add_sequence().unwrap();
    // The prompt's steps want no logits, so they stop early in the last layer.
    session.step(&[kvern::Input::new(sequence, &tokens[..200], 0)]).unwrap();
    let found = all_logits(session, sequence, &tokens[200..], 51);
    assert_close(&found, &logits[logits.len() - found.len()..], 0.003, what);
}

#[test]
fn any_number_of_layers_can_go_to_the_gpu() {
    let Some(gpu) = gpu() else { return };
    for (asked, gpu_layers, device_caches) in [(0, 0, 0), (1, 1, 0), (2, 2, 1), (99, 3, 2)] {
        let mut options = options(F16, F16);
        options.gpu_layers = Some(asked);
        let mut session = Session::new(&tiny_model(), gpu, &options).unwrap();
        let found = session.placement();
        assert_eq!((found.layers, found.gpu_layers), (3, gpu_layers));
        assert_eq!((found.device_caches, found.cpu_caches), (device_caches, 2 - device_caches));
        assert_eq!(found.fallbacks, []);
        check_logits(&mut session, asked);
    }
}

#[test]
fn an_op_that_is_sent_to_the_cpu_is_named() {
    let Some(gpu) = gpu() else { return };
    use OpKind::{Attention, Embed, GatedMatmul, Matmul, SelectRows, SetRows};
    for op in [Embed, Matmul, GatedMatmul, SetRows, Attention, SelectRows] {
        let mut options = options(F16, F16);
        options.cpu_ops = vec![op];
        let mut session = Session::new(&tiny_model(), gpu, &options).unwrap();
        assert_eq!(session.placement().fallbacks[0].op, op);
        check_logits(&mut session, op);
    }
}

fn with_placement(ty: CacheType, placement: CachePlacement, cpu_ops: &[OpKind]) -> SessionOptions {
    let mut options = options(ty, ty);
    (options.cache_placement, options.cpu_ops) = (placement, cpu_ops.to_vec());
    options
}

#[test]
fn the_gpu_attends_from_a_host_buffer_that_the_cpu_encodes_into() {
    let Some(gpu) = gpu() else { return };
    let session = |options| Session::new(&tiny_model(), gpu, &options);
    if !gpu.info().shares_host_memory {
        assert!(session(with_placement(Kv4, CachePlacement::Host, &[])).is_err());
        return;
    }
    // The text crosses a page boundary, so the cache grows and a page is sealed on the way.
    let prompt = &expected().0[..120];
    for &ty in affordable(gpu, &[Kv4, Q8_0, Tbq4_0], &[Kv4]) {
        let on_device = session(with_placement(ty, CachePlacement::Device, &[])).unwrap();
        let on_host = session(with_placement(ty, CachePlacement::Host, &[])).unwrap();
        let mixed = session(with_placement(ty, CachePlacement::Auto, &[OpKind::SetRows])).unwrap();
        assert_eq!(on_device.placement().device_caches, 2);
        assert_eq!(on_host.placement().shared_caches, 2);
        assert_eq!(mixed.placement().shared_caches, 2);
        let fallbacks = mixed.placement().fallbacks.iter().map(|found| (found.op, found.count));
        assert_eq!(Vec::from_iter(fallbacks), [(OpKind::SetRows, 2)]);

        let text = greedy_text(on_device, prompt, 16);
        assert_eq!(greedy_text(on_host, prompt, 16), text, "{ty}");
        assert_eq!(greedy_text(mixed, prompt, 16), text, "{ty}");
    }
}

#[test]
fn a_cache_that_the_cpu_needs_cannot_be_kept_on_the_device() {
    let options = with_placement(Kv4, CachePlacement::Device, &[OpKind::SetRows]);
    for device in devices() {
        let error = Session::new(&tiny_model(), device, &options).unwrap_err().to_string();
        assert!(error.contains("host"), "{error}");
    }
}

#[test]
fn a_software_adapter_is_used_only_when_asked_for() {
    let device = Device::open(&DeviceChoice::Auto, Some(1)).unwrap();
    assert_ne!(device.info().kind, DeviceKind::SoftwareGpu);
}

/// How far the logits of any placement may lie from transformers'. MXFP4 kernels may round their inputs to 8 bits.
const PLACED_ERROR: f32 = 0.02;

/// A prompt whose experts are streamed, a few tokens together, and then enough lone ones for experts to change places.
fn check_family(family: &Family, device: &Device, options: &SessionOptions) -> kvern::Placement {
    let (mut session, sequence) = start(&family.model(), device, options);
    for (range, step) in [(0..128, 128), (128..138, 5), (138..168, 1), (168..200, 32)] {
        let found = all_logits(&mut session, sequence, &family.tokens[range.clone()], step);
        family.check(&found, range.start, range.len(), PLACED_ERROR, session.placement());
    }
    session.placement().clone()
}

#[test]
fn experts_in_ram_give_the_logits_of_the_whole_model() {
    let Some(gpu) = gpu() else { return };
    let is_cuda = gpu.info().name.starts_with("CUDA");
    let cases = [("qwen35moe", 2), ("gpt-oss", 0), ("gemma4-moe", 1), ("qwen4", 3)];
    for &(name, resident) in affordable(gpu, &cases, &cases[..1]) {
        let mut options = options(F16, F16);
        (options.experts_in_ram, options.resident_experts) = (vec![0, 1], resident);
        let found = check_family(&Family::new(name), gpu, &options);
        assert_eq!(found.layers_with_experts_in_ram, 2);
        assert_eq!(found.resident_experts, if is_cuda { resident } else { 0 });
    }
}

/// Under the CUDA emulator these are two cards, and a card beside a Vulkan adapter.
#[test]
fn several_gpus_give_the_logits_of_one() {
    let gpus = Device::list().unwrap().into_iter().filter(|info| info.kind != DeviceKind::Cpu);
    let names = Vec::from_iter(gpus.map(|info| info.name));
    // Gemma's last layers read the caches of earlier ones, which then lie on the other GPU.
    for (pair, name) in names.windows(2).zip(["gemma4-e", "qwen35moe"].into_iter().cycle()) {
        let device = Device::open(&pair.join(",").parse().unwrap(), Some(2)).unwrap();
        let mut options = options(F16, F16);
        (options.gpu_shares, options.experts_in_ram) = (vec![1, 1], vec![0]);
        let found = check_family(&Family::new(name), &device, &options);
        assert_eq!(Vec::from_iter(found.gpus.iter().map(|(name, _)| name.clone())), pair);
    }
    for wrong in ["CPU,CPU-avx2", "a,A"] {
        assert!(matches!(
            Device::open(&wrong.parse().unwrap(), None),
            Err(kvern::Error::Invalid(_))
        ));
    }
}
