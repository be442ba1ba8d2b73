//! A token's logits are the same bits whatever else is in its step, up to 16 tokens. wgpu keeps
//! that only within rounding, which the other tests cover.

use kvern::CacheType::{self, *};
use kvern::formats::{Matrix, WeightType};
use kvern::{Device, DeviceChoice, Input, Model, Session};

use crate::support::*;

/// The CPU, and a CUDA card if there is one.
pub fn exact_devices() -> impl Iterator<Item = &'static Device> {
    devices().filter(|device| ["CPU", "CUDA"].iter().any(|it| device.info().name.starts_with(it)))
}

fn bits(logits: &[f32]) -> Vec<u32> {
    // Adding zero makes both zeros one.
    logits.iter().map(|logit| (logit + 0.0).to_bits()).collect()
}

/// Follows a prompt with 40 tokens, which cross a page's end: one by one, and then in steps of many
/// sizes, beside other sequences that are shorter and longer.
fn check(what: &str, model: &Model, device: &Device, ty: CacheType, prompt_len: usize) {
    let mut random = fastrand::Rng::with_seed(prompt_len as u64);
    let mut tokens = |count| Vec::from_iter((0..count).map(|_| random.u32(..64)));
    let (prompt, text, other_text) = (tokens(prompt_len), tokens(40), tokens(16));
    let mut session = Session::new(model, device, &options(ty, ty)).unwrap();
    let prompts = [prompt.clone(), prompt, tokens(3), tokens(prompt_len + 200)];
    let [alone, own, shorter, longer] = prompts.map(|prompt| {
        let sequence = session.add_sequence().unwrap();
        session.feed(sequence, &prompt).unwrap();
        sequence
    });
    let expected = all_logits(&mut session, alone, &text, 1);

    // The tokens of the shorter sequence, of this one, and of the longer.
    let steps = [[0, 2, 0], [1, 1, 1], [0, 4, 0], [3, 5, 2], [0, 16, 0], [9, 1, 6], [0, 9, 1]];
    let mut done = 0;
    for [before, count, after] in steps.into_iter().cycle() {
        if done == text.len() {
            break;
        }
        let count = session.next_chunk(own, count.min(text.len() - done)).unwrap();
        let after = session.next_chunk(longer, after).unwrap();
        let mut inputs = vec![
            Input::new(shorter, &other_text[..before], 0),
            Input::new(own, &text[done..][..count], count),
            Input::new(longer, &other_text[..after], after),
        ];
        inputs.retain(|input| !input.tokens.is_empty());
        session.step(&inputs).unwrap();
        for (found, expected) in
            session.logits().take(count).zip(expected.chunks(model.vocab_size).skip(done))
        {
            let step = (&device.info().name, what, ty, done, [before, count, after]);
            let error = relative_error(found, expected);
            assert!(bits(found) == bits(expected), "{step:?} differs by {error}");
        }
        done += count;
    }
}

#[test]
fn company_changes_no_bit_in_any_family() {
    let families = [
        "qwen35",
        "qwen4",
        "gpt-oss",
        "rwkv6qwen2",
        "gemma3",
        "gemma4-e",
        "gemma4-moe",
        "gemma4",
        "lfm2",
        "qwen35moe",
        "granitemoe",
        "qwen2",
        "mistral3",
    ];
    for device in exact_devices() {
        for name in affordable(device, &families, &families[..4]) {
            let mut model = Family::new(name).model();
            model.trained_context = 4096;
            check(name, &model, device, Kv4, 240);
        }
    }
}

#[test]
fn company_changes_no_bit_under_any_cache_type_where_attention_is_split() {
    let mut model = tiny_model();
    model.trained_context = 4096;
    attention(&mut model.layers[1].mixer).window = Some(1100);
    for device in exact_devices() {
        for &ty in affordable(device, CacheType::ALL, &[Kv4, Tbq4_0, F16]) {
            check("a deep context", &model, device, ty, 1260);
        }
    }
}

/// Random bytes in which no f16 scale can be large, wherever a type keeps it.
fn quantised(ty: WeightType, rows: usize, cols: usize, random: &mut fastrand::Rng) -> Matrix {
    let bytes = rows * ty.row_bytes(cols).unwrap();
    let pairs = (0..bytes / 2).flat_map(|_| [random.u8(..), random.u8(4..12)]);
    Matrix::new(ty, rows, cols, Vec::from_iter(pairs).into()).unwrap()
}

#[test]
fn company_changes_no_bit_over_quantised_weights_of_many_tiles() {
    use WeightType::{Mxfp4, Nvfp4, Q4K};
    let has_f16_scales = |ty: &WeightType| ty.dense().is_none() && ![Mxfp4, Nvfp4].contains(ty);
    let types = Vec::from_iter(WeightType::ALL.iter().copied().filter(has_f16_scales));
    const HIDDEN: usize = 19 * 256;
    let avx2 = Device::open(&DeviceChoice::Named("CPU-avx2".into()), Some(2)).ok();
    for device in exact_devices().map(|device| device as &Device).chain(&avx2) {
        for &ty in affordable(device, &types, &[Q4K]) {
            let mut model = tiny_model();
            let (width, mut random) = (model.width, fastrand::Rng::with_seed(0));
            model.layers.truncate(1);
            let block = &mut model.layers[0].feed_forward;
            for product in [&mut block.gate, &mut block.up] {
                *product = matrix(HIDDEN, width, |_, _| random.f32() - 0.5);
            }
            block.down = quantised(ty, width, HIDDEN, &mut random);
            check(&ty.to_string(), &model, device, Kv4, 5);
        }
    }
}
