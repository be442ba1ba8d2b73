//! Each family's logits against another implementation's, for each format, cache type and device.

use std::ops::Range;
use std::sync::Arc;

use kvern::CacheType::{self, *};
use kvern::{Device, Model, OpKind, SessionOptions};

use crate::logits::bound;
use crate::support::*;

/// The families that are run with every cache type.
const FAMILIES: [&str; 4] = ["qwen2", "qwen3", "gemma3", "qwen35"];
/// The families with experts, of which the Qwens and gpt-oss have YaRN too, and how much of a cache
/// type's loss reaches their logits, beside the tiny Llama's. A software adapter takes gpt-oss, which
/// has the most that is new to a backend.
const MIXTURES: [(&str, f32); 5] = [
    ("gpt-oss", 1.8),
    ("granitemoe", 0.7),
    ("mixtral", 1.0),
    ("qwen3moe", 0.4),
    ("qwen35moe", 0.15),
];
/// The families that differ from those above only outside their caches, or in how they share them. A
/// software adapter takes the first three, which have all that is new to a backend.
const OTHERS: [&str; 8] =
    ["gemma4-e", "gemma4-moe", "mistral3", "gemma4", "lfm2", "muse-glimmer", "smollm3", "spark2_5"];
/// Kernels for MXFP4 may round their inputs to 8 bits.
const MXFP4_ERROR: f32 = 0.02;
/// Kernels may round to f16, and these narrow models have few values to average that over.
const EXACT_ERROR: f32 = 0.005;

/// A device's rounding tips a few codes to their neighbours, and the next layers spread that. So its
/// logits may lie this share of a type's loss from the reference's. Unrelated codes would give 1.4.
const SHARE_OF_LOSS: f32 = 0.5;
/// For Gemma's heads of 256, a GPU's error feedback has a block-diagonal metric, and so seals keys
/// with other codes than the reference's.
const SHARE_WITH_OTHER_CODES: f32 = 1.1;
/// A device may lose this many times as much as the reference does.
const MOST_LOSS: f32 = 1.15;
/// Prefill across two page boundaries, and then from inside a page, and decoding across a third.
const STEPS: [(Range<usize>, usize); 3] = [(0..300, 512), (300..376, 512), (376..400, 1)];

/// Compares with the logits of transformers, and returns the ops that ran on the CPU instead.
fn check(
    family: &Family,
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    bound: f32,
) -> Vec<OpKind> {
    let (mut session, sequence) = start(model, device, options);
    let what = (&device.info().name, options.key_type);
    for (positions, step) in STEPS {
        let found = all_logits(&mut session, sequence, &family.tokens[positions.clone()], step);
        family.check(&found, positions.start, positions.len(), bound, what);
    }
    session.placement().fallbacks.iter().map(|fallback| fallback.op).collect()
}

/// The ops that a GPU must leave to the CPU: only the look-up in an n-gram table.
fn host_ops(family: &Family, device: &Device) -> Vec<OpKind> {
    let is_gpu = device.info().kind != kvern::DeviceKind::Cpu;
    Vec::from_iter((is_gpu && family.name == "qwen4").then_some(OpKind::Embed))
}

/// The logits of each of [`STEPS`], cut to those that the fixture has.
fn logits_by_step(family: &Family, device: &Device, ty: CacheType) -> [Vec<f32>; 3] {
    let model = family.model();
    let (mut session, sequence) = start(&model, device, &options(ty, ty));
    let fallbacks = session.placement().fallbacks.iter().map(|fallback| fallback.op);
    assert_eq!(Vec::from_iter(fallbacks), host_ops(family, device));
    STEPS.map(|(positions, step)| {
        let logits = all_logits(&mut session, sequence, &family.tokens[positions], step);
        logits.chunks(model.vocab_size).flat_map(|row| &row[..Family::LOGITS]).copied().collect()
    })
}

/// An exact cache must give transformers' logits. Any other must give those of the reference kernels
/// under the same type, and lose no more than they do.
fn check_every_cache_type(device: &Device) {
    for name in FAMILIES {
        let family = Family::new(name);
        assert_eq!(check(&family, &family.model(), device, &options(F32, F32), EXACT_ERROR), []);
        let sample: &[_] = if name == "gemma3" { &[Kv4] } else { &[] };
        for &ty in affordable(device, CacheType::ALL, sample).iter().filter(|&&ty| ty != F32) {
            check_against_reference(&family, device, ty);
        }
    }
}

fn check_against_reference(family: &Family, device: &Device, ty: CacheType) {
    let found = logits_by_step(family, device, ty);
    let reference = logits_by_step(family, &Device::reference(), ty);
    let is_gpu = device.info().kind != kvern::DeviceKind::Cpu;
    let has_other_codes = is_gpu && matches!(family.name, "gemma3" | "gemma4") && ty.is_sealed();
    let share = if has_other_codes { SHARE_WITH_OTHER_CODES } else { SHARE_OF_LOSS };
    for (((positions, _), found), reference) in STEPS.into_iter().zip(found).zip(reference) {
        let exact = &family.logits[positions.start * Family::LOGITS..][..found.len()];
        let loss = relative_error(&reference, exact);
        let what = (family.name, ty, positions.start);
        assert_close(&found, &reference, EXACT_ERROR + share * loss, what);
        assert_close(&found, exact, EXACT_ERROR + MOST_LOSS * loss, what);
    }
}

#[test]
fn each_other_family_agrees_with_transformers_or_llama_cpp_from_both_kinds_of_file() {
    for device in devices() {
        for &name in affordable(device, &OTHERS, &OTHERS[..3]) {
            let family = Family::new(name);
            let files = ["model.gguf", "hf"];
            let files = if name == "spark2_5" { &files[..1] } else { &files };
            for file in affordable(device, files, &files[..1]) {
                let exact = options(F32, F32);
                assert_eq!(check(&family, &family.load(file), device, &exact, EXACT_ERROR), []);
            }
            // A layer that reads another's sealed cache must find its own page too.
            let sample: &[_] = if name == "gemma4-e" { &[Kv4] } else { &[] };
            for &ty in affordable(device, &[Kv4, Q8_0], sample) {
                check_against_reference(&family, device, ty);
            }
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
    files.extend(FAMILIES.map(|name| (name, "hf")));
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
fn qwen4_agrees_with_transformers_far_past_its_sparse_budget() {
    let family = Family::new("qwen4");
    let exact = options(F32, F32);
    for device in devices() {
        for file in affordable(device, &["model.gguf", "hf"], &["model.gguf"]) {
            let fallbacks = check(&family, &family.load(file), device, &exact, EXACT_ERROR);
            assert_eq!(fallbacks, host_ops(&family, device));
        }
        for &ty in affordable(device, CacheType::ALL, &[Kv4]) {
            check_against_reference(&family, device, ty);
        }
    }

    // Attending to every position is another model.
    let mut dense = family.model();
    attention(&mut dense.layers[1].mixer).indexer = None;
    let (mut session, sequence) = start(&dense, cpu(), &exact);
    let last = &session.feed(sequence, &family.tokens).unwrap()[..Family::LOGITS];
    let expected = &family.logits[family.logits.len() - Family::LOGITS..];
    assert!(relative_error(last, expected) > 10.0 * EXACT_ERROR);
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
            ("gemma4-e", OpKind::Rope),
            ("qwen35", OpKind::Convolve),
            ("qwen35", OpKind::GatedDeltaNet),
            ("qwen4", OpKind::Indexer),
            ("rwkv6qwen2", OpKind::Elementwise),
        ] {
            let (family, mut options) = (Family::new(name), options(F32, F32));
            (options.gpu_layers, options.cpu_ops) = (Some(3), vec![op]);
            assert!(check(&family, &family.model(), gpu, &options, EXACT_ERROR).contains(&op));
        }
    }
}
