//! YaRN's settings, and the caller's overrides. The `kvern` crate checks YaRN's logits.

use kvern_model::ErrorKind::{BadOption, Invalid};
use kvern_model::{Model, ModelFiles, Result, RopeOptions, RopeScaling};
use serde_json::json;

use crate::gguf_writer::{GgufWriter, open_bytes};
use crate::support::{assert_refused, attention, family, load, reconfigured, with_config};

fn options(change: impl FnOnce(&mut RopeOptions)) -> RopeOptions {
    let mut options = RopeOptions::default();
    change(&mut options);
    options
}

fn yarn(scale: f64, original_context: usize) -> RopeOptions {
    options(|rope| {
        rope.scaling = Some(RopeScaling::Yarn);
        rope.scale = Some(scale);
        rope.yarn_orig_ctx = Some(original_context);
    })
}

fn overridden(name: &str, options: &RopeOptions) -> Result<Model> {
    ModelFiles::open(family(name, "model.gguf"))?.model_with_rope(options)
}

/// Everything in the last layer that RoPE's settings reach.
fn turning(model: &Model) -> (Vec<f64>, f32, Option<Vec<f32>>) {
    let block = attention(model.layers.last().unwrap());
    let query_norm = block.head_norms.as_ref().map(|[query, _]| query.weight.to_vec());
    (block.rope.inverse_frequencies().to_vec(), block.scale, query_norm)
}

#[test]
fn options_give_what_the_same_settings_in_a_file_do() {
    for name in ["qwen3moe", "qwen35moe"] {
        let stated = load(family(name, "hf")).unwrap();
        let folder = reconfigured(name, json!({ "rope_parameters": { "rope_theta": 1e4 } }));
        let plain = folder.open();
        let stretched = plain.model_with_rope(&yarn(4.0, 128)).unwrap();
        assert_eq!(turning(&stretched), turning(&stated));
        assert_eq!(stretched.trained_context, stated.trained_context);

        let undone = overridden(name, &options(|rope| rope.scaling = Some(RopeScaling::None)));
        assert_eq!(turning(&undone.unwrap()), turning(&plain.model().unwrap()));
        assert_ne!(turning(&stated), turning(&plain.model().unwrap()));
    }
}

#[test]
fn each_of_yarns_settings_means_the_same_in_both_formats_and_as_an_option() {
    let from_hf = with_config(
        "mistral",
        json!({ "rope_parameters": {
            "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512, "rope_theta": 5e4,
            "beta_fast": 8, "beta_slow": 2, "extrapolation_factor": 0.5, "attention_factor": 1.5,
        }}),
    );
    let from_gguf = GgufWriter::llama()
        .set("llama.attention.head_count", 1)
        .set("llama.rope.freq_base", 5e4)
        .set("llama.rope.scaling.type", "yarn")
        .set("llama.rope.scaling.factor", 4.0)
        .set("llama.rope.scaling.original_context_length", 512)
        .set("llama.rope.scaling.yarn_beta_fast", 8.0)
        .set("llama.rope.scaling.yarn_beta_slow", 2.0)
        .set("llama.rope.scaling.yarn_ext_factor", 0.5)
        .set("llama.rope.scaling.yarn_attn_factor", 1.5);
    let mut options = yarn(4.0, 512);
    options.freq_base = Some(5e4);
    options.yarn_beta_fast = Some(8.0);
    options.yarn_beta_slow = Some(2.0);
    options.yarn_ext_factor = Some(0.5);
    options.yarn_attn_factor = Some(1.5 / (1.0 + 0.1 * 4f64.ln()));

    for model in [from_hf, from_gguf.model(), overridden("mistral", &options)] {
        let (frequencies, scale, _) = turning(&model.unwrap());
        assert_eq!(scale, 1.5 * 1.5 / 8.0);
        // Pair 6.9 turns 8 times in 512 positions, and pair 11.0 twice.
        for (pair, slowing) in [(0, 0.625), (6, 0.625), (7, 0.55), (11, 0.25), (31, 0.25)] {
            let found = frequencies[pair] / 5e4f64.powf(-(pair as f64) / 32.0);
            assert!((found - slowing).abs() < 1e-12, "pair {pair}: {found}");
        }
    }
}

#[test]
fn the_context_follows_the_scaling() {
    let context = |name, options| overridden(name, &options).unwrap().trained_context;
    assert_eq!(context("qwen3", yarn(4.0, 32_768)), 131_072);
    assert_eq!(context("qwen3", options(|rope| rope.scale = Some(2.0))), 8192);
    assert_eq!(context("qwen3", options(|rope| rope.freq_base = Some(1e6))), 4096);
    assert_eq!(context("qwen3", yarn(1e30, 32_768)), i32::MAX as usize);
    // This file states YaRN by 4 from 128 tokens, and still a context of 128.
    assert_eq!(context("qwen3moe", RopeOptions::default()), 512);
    assert_eq!(context("qwen3moe", options(|rope| rope.scale = Some(8.0))), 1024);
    assert_eq!(context("qwen3moe", options(|rope| rope.scaling = Some(RopeScaling::None))), 128);
}

#[test]
fn a_window_as_long_as_the_old_context_limits_the_new_one() {
    let writer = GgufWriter::llama().set("llama.attention.sliding_window", 128);
    let model = open_bytes(&writer.bytes()).unwrap().model_with_rope(&yarn(4.0, 128)).unwrap();
    assert_eq!(attention(&model.layers[0]).window, Some(128));
}

#[test]
fn local_layers_keep_their_own_rope() {
    for name in ["gemma3", "gpt-oss"] {
        let [stated, stretched] =
            [RopeOptions::default(), yarn(16.0, 128)].map(|rope| overridden(name, &rope).unwrap());
        for (stated, stretched) in stated.layers.iter().zip(&stretched.layers) {
            let [stated, stretched] = [stated, stretched].map(attention);
            assert_eq!(stated.rope == stretched.rope, stated.window.is_some());
            assert_eq!(stated.scale == stretched.scale, stated.window.is_some());
        }
    }
}

#[test]
fn bad_values_are_refused_by_name() {
    for (options, name) in [
        (options(|rope| rope.scale = Some(0.0)), "scale"),
        (options(|rope| rope.freq_base = Some(f64::NAN)), "freq_base"),
        (options(|rope| rope.yarn_orig_ctx = Some(0)), "yarn_orig_ctx"),
        (options(|rope| rope.yarn_ext_factor = Some(1.5)), "yarn_ext_factor"),
        (options(|rope| rope.yarn_attn_factor = Some(f64::INFINITY)), "yarn_attn_factor"),
        (options(|rope| rope.yarn_beta_fast = Some(-1.0)), "yarn_beta_fast"),
    ] {
        assert_refused(overridden("qwen3moe", &options), BadOption, &[name]);
    }
    assert_refused(overridden("rwkv6qwen2", &yarn(4.0, 128)), BadOption, &["has no RoPE"]);
    for (options, words) in [
        (options(|rope| rope.freq_base = Some(1.0)), "base above 1"),
        (options(|rope| rope.yarn_beta_slow = Some(64.0)), "beta_slow"),
        (options(|rope| rope.yarn_attn_factor = Some(1e30)), "attention factor"),
    ] {
        assert_refused(overridden("qwen3moe", &options), Invalid, &[words]);
    }
    let no_factor = with_config("qwen3", json!({ "rope_parameters": { "rope_type": "yarn" } }));
    assert_refused(no_factor, Invalid, &["rope_parameters.factor is missing"]);
}
