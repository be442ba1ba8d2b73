//! Logits against transformers', for each file format, device and cache type.

use kvern::CacheType::{self, *};
use kvern::{Device, DeviceChoice, Error, Model, ModelFiles};

use crate::support::*;

/// The error that each type may give the tiny model's logits: about a third above the format's own
/// loss under the reference kernels, and for the finest types, room for kernels that round to f16.
pub fn bound(ty: CacheType) -> f32 {
    match ty {
        F32 | F16 | BF16 => 0.003,
        Q8_0 => 0.012,
        Kv6 => 0.02,
        Kv4 => 0.07,
        Kv3 => 0.15,
        Kv2 => 0.29,
        Q4_0 => 0.12,
        Tbq4_0 | Q4Polar => 0.135,
        Tbq4K => 0.185,
        Tbq3_0 => 0.25,
        Tbq3K => 0.31,
        _ => panic!("{ty} needs a bound"),
    }
}

/// Prefills across two page boundaries, and decodes the last tokens one at a time.
fn check(model: &Model, device: &Device, key_type: CacheType, value_type: CacheType) {
    let (tokens, logits) = expected();
    let (mut session, sequence) = start(model, device, &options(key_type, value_type));
    let what = (&device.info().name, key_type, value_type);
    assert_eq!(session.placement().fallbacks, [], "{what:?}");

    let (prompt, rest) = tokens.split_at(tokens.len() - 16);
    let (prefilled, decoded) = logits.split_at(prompt.len() * model.vocab_size);
    let bound = bound(key_type).max(bound(value_type));
    assert_close(&all_logits(&mut session, sequence, prompt, 512), prefilled, bound, what);
    assert_close(&all_logits(&mut session, sequence, rest, 1), decoded, bound, what);
}

#[test]
fn a_split_gguf_agrees_with_transformers() {
    let files = ModelFiles::open(fixture("tiny-llama-00001-of-00002.gguf")).unwrap();
    devices().for_each(|device| check(&files.model().unwrap(), device, F16, F16));
}

#[test]
fn safetensors_agree_with_transformers_for_every_cache_type_on_the_cpu() {
    CacheType::ALL.iter().for_each(|&ty| check(&tiny_model(), cpu(), ty, ty));
}

#[test]
fn safetensors_agree_with_transformers_for_every_cache_type_on_the_gpu() {
    let Some(gpu) = gpu() else { return };
    let types = affordable(gpu, CacheType::ALL, &[F16, Kv4]);
    types.iter().for_each(|&ty| check(&tiny_model(), gpu, ty, ty));
}

#[test]
fn keys_and_values_of_different_families_stay_on_the_device() {
    for device in devices() {
        let pairs = [(Tbq4K, Kv4), (Q8_0, Q4_0), (Kv4, Tbq3_0), (F16, Kv3)];
        for &(keys, values) in affordable(device, &pairs, &pairs[..1]) {
            check(&tiny_model(), device, keys, values);
        }
    }
}

#[test]
fn every_instruction_set_opens_by_its_name() {
    let devices = Device::list().unwrap();
    let levels: Vec<_> = devices.iter().filter(|info| info.name.starts_with("CPU-")).collect();
    assert!(!levels.is_empty());
    for info in levels {
        let device = Device::open(&DeviceChoice::Named(info.name.to_lowercase()), Some(1)).unwrap();
        assert_eq!(device.info().name, info.name);
        check(&tiny_model(), &device, Kv4, Kv4);
    }
}

#[test]
fn logits_that_are_not_finite_are_an_error() {
    let mut model = tiny_model();
    model.output = matrix(model.vocab_size, model.width, |row, _| match row {
        7 => f32::NAN,
        _ => 0.0,
    });
    for device in devices() {
        let (mut session, sequence) = start(&model, device, &options(F16, F16));
        assert!(matches!(session.feed(sequence, &[5, 6]), Err(Error::NonFiniteLogits)));
        assert_eq!((session.tokens(sequence).unwrap().len(), session.logits().len()), (0, 0));
    }
}
