//! Each family's logits against another implementation's, for each format, cache type and device.

use std::sync::Arc;

use kvern::CacheType::{self, *};
use kvern::{Device, Model, OpKind, SessionOptions};

use crate::logits::bound;
use crate::support::*;

/// How much of a cache type's loss reaches each family's logits, beside the tiny Llama's.
const GAINS: [(&str, f32); 4] = [("qwen2", 1.1), ("qwen3", 0.6), ("gemma3", 2.4), ("qwen35", 0.3)];
/// The same for the families with experts, of which the Qwens and gpt-oss have YaRN too. A software
/// adapter takes gpt-oss, which has the most that is new to a backend.
const MIXTURES: [(&str, f32); 5] = [
    ("gpt-oss", 1.8),
    ("granitemoe", 0.7),
    ("mixtral", 1.0),
    ("qwen3moe", 0.4),
    ("qwen35moe", 0.15),
];
/// Kernels for MXFP4 may round their inputs to 8 bits.
const MXFP4_ERROR: f32 = 0.02;
/// Kernels may round to f16, and these narrow models have few values to average that over.
const EXACT_ERROR: f32 = 0.005;

/// Prefills across two page boundaries, and then from inside a page, and decodes across a third.
fn check(
    family: &Family,
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    bound: f32,
) -> Vec<OpKind> {
    let (mut session, sequence) = start(model, device, options);
    let what = (&device.info().name, options.key_type);
    for (positions, step) in [(0..300, 512), (300..376, 512), (376..400, 1)] {
        let found = all_logits(&mut session, sequence, &family.tokens[positions.clone()], step);
        family.check(&found, positions.start, positions.len(), bound, what);
    }
    session.placement().fallbacks.iter().map(|fallback| fallback.op).collect()
}

fn check_every_cache_type(device: &Device) {
    for (name, gain) in GAINS {
        let family = Family::new(name);
        let sample: &[_] = if name == "gemma3" { &[F32, Kv4] } else { &[F32] };
        for &ty in affordable(device, CacheType::ALL, sample) {
            let bound = EXACT_ERROR.max(gain * bound(ty));
            assert_eq!(check(&family, &family.model(), device, &options(ty, ty), bound), []);
        }
    }
}

#[test]
fn each_gguf_agrees_with_transformers_for_every_cache_type_on_the_cpu() {
    check_every_cache_type(cpu());
}

#[test]
fn each_gguf_agrees_with_transformers_for_every_cache_type_on_a_gpu() {
    devices().skip(1).for_each(check_every_cache_type);
}

#[test]
fn each_familys_safetensors_agree_with_transformers_as_do_the_ggufs_most_like_llama() {
    let mut files = vec![("mistral", "model.gguf"), ("mistral", "hf")];
    files.extend([("granite", "model.gguf"), ("granite", "hf"), ("gpt-oss", "hf-unpacked")]);
    files.extend(GAINS.map(|(name, _)| (name, "hf")));
    for device in devices() {
        for &(name, file) in affordable(device, &files, &files[..1]) {
            let family = Family::new(name);
            assert_eq!(
                check(&family, &family.load(file), device, &options(F32, F32), EXACT_ERROR),
                []
            );
        }
    }
}

#[test]
fn each_mixture_agrees_with_transformers_from_both_kinds_of_file() {
    let cases = [("model.gguf", F32), ("hf", F32), ("model.gguf", Q8_0), ("model.gguf", Kv4)];
    for device in devices() {
        for &(name, gain) in affordable(device, &MIXTURES, &MIXTURES[..1]) {
            let family = Family::new(name);
            let exact = if name == "gpt-oss" { MXFP4_ERROR } else { EXACT_ERROR };
            for &(file, ty) in affordable(device, &cases, &cases[..1]) {
                let bound = exact.max(gain * bound(ty));
                assert_eq!(check(&family, &family.load(file), device, &options(ty, ty), bound), []);
            }
        }
    }
}

#[test]
fn a_key_bias_as_large_as_qwens_costs_kverns_own_formats_nothing() {
    let family = Family::new("qwen2");
    let (plain, mut biased) = (family.model(), family.model());
    for layer in &mut biased.layers {
        // As in Qwen2.5: of length 600, in the pairs that RoPE barely turns.
        let bias = attention(&mut layer.mixer).key.bias.as_mut().unwrap();
        [30, 31, 62, 63].into_iter().for_each(|index| Arc::make_mut(bias)[index] += 300.0);
    }
    for device in devices() {
        let loss = |model: &Model, ty| {
            let [found, exact] = [ty, F32].map(|ty| {
                let (mut session, sequence) = start(model, device, &options(ty, ty));
                all_logits(&mut session, sequence, &family.tokens, 512)
            });
            relative_error(&found, &exact)
        };
        let cases = [(Kv4, 0.0..1.1), (Q4_0, 3.0..f32::MAX), (Kv3, 0.0..1.1), (Kv2, 0.0..1.1)];
        // A software adapter meets such keys in the conformance cases.
        for &(ty, ref ratios) in affordable(device, &cases, &[]) {
            let ratio = loss(&biased, ty) / loss(&plain, ty);
            assert!(ratios.contains(&ratio), "{ty} loses {ratio} times as much with the bias");
        }
    }
}

#[test]
fn qrwkv_agrees_with_llama_cpp_whatever_the_cache_type() {
    let family = Family::new("rwkv6qwen2");
    for device in devices() {
        for &ty in affordable(device, CacheType::ALL, &[Kv4]) {
            assert_eq!(check(&family, &family.model(), device, &options(ty, ty), EXACT_ERROR), []);
        }
    }
}

#[test]
fn another_head_size_runs_on_the_cpu_and_is_named() {
    let family = Family::new("rwkv6qwen2-16");
    for (index, device) in devices().enumerate() {
        let fallbacks = check(&family, &family.model(), device, &options(F16, F16), EXACT_ERROR);
        assert_eq!(fallbacks, Vec::from_iter((index > 0).then_some(OpKind::GatedLinearAttn)));
    }
}

#[test]
fn windows_and_states_can_be_split_between_a_gpu_and_the_cpu() {
    for gpu in devices().skip(1) {
        for (name, op) in [
            ("gemma3", OpKind::SetRows),
            ("gemma3", OpKind::Norm),
            ("qwen35", OpKind::Convolve),
            ("qwen35", OpKind::GatedDeltaNet),
            ("rwkv6qwen2", OpKind::Elementwise),
        ] {
            let (family, mut options) = (Family::new(name), options(F32, F32));
            (options.gpu_layers, options.cpu_ops) = (Some(3), vec![op]);
            assert!(check(&family, &family.model(), gpu, &options, EXACT_ERROR).contains(&op));
        }
    }
}
