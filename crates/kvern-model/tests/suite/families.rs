//! What each family reads from its files. Their logits are checked in the `kvern` crate.

use std::fs;

use kvern_model::ErrorKind::{Invalid, Unsupported};
use kvern_model::{Model, ModelFiles, Tokenizer};
use safetensors::SafeTensors;
use serde_json::json;

use crate::gguf_writer::{GgufWriter, WIDTH};
use crate::support::{HfCopy, assert_refused, attention, family, load, parsed, plain, with_config};

fn windows(model: &Model) -> Vec<Option<usize>> {
    model.layers.iter().map(|layer| attention(layer).window).collect()
}

fn gemma(layers: u32) -> GgufWriter {
    GgufWriter::decoder("gemma3", layers)
        .set("gemma3.attention.sliding_window", 16)
        .set("gemma3.rope.freq_base", 1e6)
        .set("gemma3.rope.scaling.factor", 8.0)
        .in_layers(layers, &["post_attention_norm", "post_ffw_norm"], &[WIDTH])
        .in_layers(layers, &["attn_q_norm", "attn_k_norm"], &[WIDTH / 2])
}

#[test]
fn both_formats_have_the_same_weights() {
    let dense = ["mistral", "qwen2", "qwen3", "gemma3", "qwen35", "granite"];
    for name in dense.into_iter().chain(["granitemoe", "mixtral", "qwen3moe", "qwen35moe"]) {
        let [gguf, hf] = ["model.gguf", "hf"].map(|file| load(family(name, file)).unwrap());
        assert_eq!((&gguf.architecture, gguf.parameters()), (&hf.architecture, hf.parameters()));

        let file = fs::read(family(name, "hf/model.safetensors")).unwrap();
        let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
        tensors.retain(|(name, _)| {
            !["vision", "visual", "multi_modal"].iter().any(|part| name.contains(part))
        });
        let stored: usize =
            tensors.iter().map(|(_, tensor)| tensor.shape().iter().product::<usize>()).sum();
        assert_eq!(hf.parameters(), stored as u64, "{name}");
    }
}

#[test]
fn a_model_saved_without_its_part_for_images_loads_too() {
    for name in ["gemma3", "qwen35", "qwen35moe"] {
        let file = fs::read(family(name, "hf/model.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&file).unwrap().tensors().into_iter();
        let text = tensors.filter(|(name, _)| name.contains("language_model."));
        let renamed = text.map(|(name, tensor)| (name.replace("language_model.", ""), tensor));
        let copy = HfCopy::of(&family(name, "hf"))
            .write("model.safetensors", safetensors::serialize(renamed, None).unwrap())
            .edit("config.json", |config| *config = config["text_config"].take());
        let whole = load(family(name, "hf")).unwrap();
        assert_eq!(copy.open().model().unwrap().parameters(), whole.parameters());
    }
}

#[test]
fn every_sixth_layer_of_gemma_is_global_unless_the_file_says_otherwise() {
    let model = gemma(7).model().unwrap();
    assert_eq!(windows(&model), [[Some(16); 5].as_slice(), &[None, Some(16)]].concat());
    let second_pair = |layer: usize| attention(&model.layers[layer]).rope.inverse_frequencies()[1];
    assert_eq!(second_pair(0), 1e4f64.powf(-1.0 / 16.0), "the scaling is for global layers");
    assert_eq!(second_pair(5), 1e6f64.powf(-1.0 / 16.0) / 8.0);

    const PATTERN: &str = "gemma3.attention.sliding_window_pattern";
    let listed = |flags: Vec<bool>| gemma(2).set(PATTERN, flags).model();
    assert_eq!(windows(&listed(vec![false, true]).unwrap()), [None, Some(16)]);
    assert_refused(listed(vec![true]), Invalid, &[PATTERN, "2 flags"]);
    assert_eq!(
        windows(&gemma(2).without("gemma3.attention.sliding_window").model().unwrap()),
        [None; 2]
    );
}

#[test]
fn the_largest_gemma_scales_by_its_width_over_its_heads() {
    // With four heads of 32, that differs from the head size.
    let scale = |layers| {
        let writer = gemma(layers)
            .set("gemma3.attention.head_count", 4)
            .set("gemma3.attention.head_count_kv", 2)
            .set("gemma3.attention.key_length", 32)
            .in_layers(layers, &["attn_q"], &[128, WIDTH])
            .in_layers(layers, &["attn_output"], &[WIDTH, 128]);
        attention(&writer.model().unwrap().layers[0]).scale
    };
    assert_eq!([scale(1), scale(62)], [32f32.sqrt().recip(), 0.25]);
    let from_hf = with_config("gemma3", json!({ "query_pre_attn_scalar": 16 })).unwrap();
    assert_eq!(attention(&from_hf.layers[0]).scale, 0.25);
}

#[test]
fn gemmas_older_settings_agree_with_the_newer() {
    let older = json!({
        "layer_types": null, "sliding_window_pattern": 2, "rope_parameters": null,
        "rope_local_base_freq": 2e4, "rope_scaling": { "rope_type": "linear", "factor": 8.0 },
    });
    let [older, newer] = [older, json!({})].map(|fields| with_config("gemma3", fields).unwrap());
    assert_eq!(windows(&older), [Some(100), None, Some(100)]);
    for (older, newer) in older.layers.iter().zip(&newer.layers) {
        assert_eq!(attention(older).rope, attention(newer).rope);
    }
}

#[test]
fn mistral_has_its_window_on_every_layer() {
    let from_hf = with_config("mistral", json!({ "sliding_window": 64 })).unwrap();
    assert_eq!((from_hf.architecture.as_str(), windows(&from_hf)), ("llama", vec![Some(64); 2]));
    let from_gguf =
        |window| GgufWriter::llama().set("llama.attention.sliding_window", window).model();
    assert_eq!(
        [16, 0, 128].map(|size: u32| windows(&from_gguf(size).unwrap())[0]),
        [Some(16), None, None]
    );
}

#[test]
fn qwen35_leaves_out_the_blocks_that_only_draft() {
    let with_drafting = |count: u32| {
        let writer = GgufWriter::decoder("qwen35", 2)
            .set("qwen35.nextn_predict_layers", count)
            .set("qwen35.full_attention_interval", 1)
            .set("qwen35.ssm.time_step_rank", 2)
            .set("qwen35.ssm.state_size", 64)
            .set("qwen35.ssm.conv_kernel", 4)
            .without("blk.0.ffn_norm.weight")
            .in_layers(1, &["post_attention_norm"], &[WIDTH])
            .in_layers(1, &["attn_q"], &[2 * WIDTH, WIDTH])
            .in_layers(1, &["attn_q_norm", "attn_k_norm"], &[WIDTH / 2]);
        writer.model()
    };
    assert_eq!(with_drafting(1).unwrap().layers.len(), 1);
    assert_refused(with_drafting(2), Invalid, &["nextn_predict_layers"]);
}

#[test]
fn variants_that_kvern_cannot_run_are_refused_by_name() {
    let cases = [
        ("qwen2", json!({ "use_sliding_window": true }), "use_sliding_window"),
        ("qwen3", json!({ "rope_parameters": { "rope_type": "dynamic" } }), "dynamic"),
        ("qwen3", json!({ "model_type": "qwen2_moe" }), "qwen2, qwen3, qwen3_moe"),
        (
            "qwen2",
            json!({ "model_type": "qwen3", "head_dim": 64, "attention_bias": true }),
            "attention_bias",
        ),
        (
            "gemma3",
            json!({ "final_logit_softcapping": 30.0 }),
            "text_config.final_logit_softcapping",
        ),
        ("gemma3", json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        ("gemma3", json!({ "hidden_activation": "gelu" }), "hidden_activation"),
        ("gemma3", json!({ "layer_types": ["chunked_attention", "", ""] }), "chunked_attention"),
        ("qwen35", json!({ "linear_value_head_dim": 32 }), "linear_value_head_dim"),
    ];
    for (name, fields, word) in cases {
        assert_refused(with_config(name, fields), Unsupported, &[word]);
    }
    let cases = [
        ("qwen35", json!({ "layer_types": ["full_attention"] }), "a list of 3 strings"),
        ("qwen35", json!({ "linear_num_key_heads": 3 }), "linear_num_key_heads"),
        ("qwen35", json!({ "linear_conv_kernel_dim": 2_000_000_000 }), "conv1d"),
        ("qwen3", json!({ "model_type": "qwen2" }), "q_proj.bias is missing"),
    ];
    for (name, fields, word) in cases {
        assert_refused(with_config(name, fields), Invalid, &[word]);
    }
    let other = GgufWriter::decoder("qwen2moe", 1).model();
    assert_refused(other, Unsupported, &["qwen2moe", "qwen2, qwen3, qwen3moe, qwen35"]);
}

/// A family's tokenizers, each checked against the ids that its maker gave for a sample.
fn checked_tokenizers(name: &str) -> [Tokenizer; 2] {
    let file = fs::read(family(name, "expected.safetensors")).unwrap();
    let (_, header) = SafeTensors::read_metadata(&file).unwrap();
    let text = &header.metadata().as_ref().unwrap()["sample"];
    let ids = SafeTensors::deserialize(&file).unwrap().tensor("sample").unwrap();
    let ids: Vec<_> = ids.data().as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();
    ["model.gguf", "hf"].map(|file| {
        let tokenizer = ModelFiles::open(family(name, file)).unwrap().tokenizer().unwrap();
        assert_eq!(plain(&tokenizer, text), ids, "{file}");
        assert_eq!(&tokenizer.decode(&ids), text, "{file}");
        tokenizer
    })
}

#[test]
fn gemmas_vocabulary_gives_sentencepieces_own_ids() {
    for tokenizer in checked_tokenizers("gemma3") {
        assert_eq!(parsed(&tokenizer, "<start_of_turn><end_of_turn>"), [5, 6]);
        assert!(tokenizer.adds_bos() && tokenizer.is_end_of_generation(6));
    }
}

#[test]
fn gpt_oss_splits_text_as_the_tokenizers_package_does_and_goes_on_after_a_message() {
    for tokenizer in checked_tokenizers("gpt-oss") {
        let ids = parsed(&tokenizer, "<|end|><|return|><|call|>");
        assert!(ids.iter().all(|&id| tokenizer.is_control(id)));
        let ends = ids.iter().map(|&id| tokenizer.is_end_of_generation(id));
        assert_eq!(Vec::from_iter(ends), [false, true, true]);
    }
}

#[test]
fn gpt_oss_has_a_window_in_every_other_layer() {
    for file in ["model.gguf", "hf"] {
        assert_eq!(windows(&load(family("gpt-oss", file)).unwrap()), [Some(100), None]);
    }
    let unlisted = with_config("gpt-oss", json!({ "layer_types": null })).unwrap();
    assert_eq!(windows(&unlisted), [Some(100), None]);
}

#[test]
fn granite_without_rope_or_with_absurd_scales_is_refused() {
    let granite = || GgufWriter::decoder("granite", 1);
    let listed_heads = granite().set("granite.attention.head_count_kv", vec![2, 2]);
    assert_eq!(attention(&listed_heads.model().unwrap().layers[0]).kv_heads, 2);
    let uneven = granite().set("granite.attention.head_count_kv", vec![2, 0]);
    assert_refused(uneven.model(), Invalid, &["head_count_kv"]);
    let unturned = granite().set("granite.rope.scaling.finetuned", false);
    assert_refused(unturned.model(), Unsupported, &["rope.scaling.finetuned"]);
    assert_refused(granite().set("granite.logit_scale", -1.0).model(), Invalid, &["logit_scale"]);
    let tiny = granite().set("granite.residual_scale", 1e-30);
    assert_refused(tiny.model(), Invalid, &["residual scale"]);
}

#[test]
fn fused_queries_keys_and_values_are_sliced_with_either_kind_of_bias() {
    let fused = |rows| {
        let names = ["q", "k", "v"].map(|name| format!("blk.0.attn_{name}.weight"));
        let writer = GgufWriter::decoder("qwen2", 1).set("qwen2.attention.head_count_kv", 1);
        let writer = names.iter().fold(writer, |writer, name| writer.without(name));
        writer.in_layers(1, &["attn_qkv"], &[rows, WIDTH])
    };
    let biases: Vec<f32> = (0..128u8).map(f32::from).collect();
    let together = fused(128).values("blk.0.attn_qkv.bias", &[128], &biases);
    let apart = fused(128)
        .values("blk.0.attn_q.bias", &[64], &biases[..64])
        .values("blk.0.attn_k.bias", &[32], &biases[64..96])
        .values("blk.0.attn_v.bias", &[32], &biases[96..]);
    for writer in [together, apart] {
        let model = writer.model().unwrap();
        let block = attention(&model.layers[0]);
        let parts = [&block.query, &block.key, &block.value];
        assert_eq!(parts.map(|part| part.bias.as_deref().unwrap()).concat(), biases);
        let [query, key, value] = parts.map(|part| part.matrix.data().as_ptr_range());
        assert_eq!((query.end, key.end), (key.start, value.start));
    }
    assert_refused(fused(192).model(), Invalid, &["blk.0.attn_qkv.weight", "[128, 64]"]);
}

#[test]
fn a_mistral_with_layer_types_has_windows_only_in_those_layers() {
    let types = ["full_attention", "sliding_attention"];
    for model_type in ["mistral", "ministral"] {
        let fields = json!({"model_type": model_type, "sliding_window": 50, "layer_types": types});
        assert_eq!(windows(&with_config("mistral", fields).unwrap()), [None, Some(50)]);
    }
}

#[test]
fn settings_that_transformers_would_apply_to_any_family_are_refused() {
    for (fields, key) in [
        (json!({"is_causal": false}), "is_causal"),
        (json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "per_layer_config"),
    ] {
        assert_refused(with_config("qwen3", fields), Unsupported, &[key]);
    }
}

#[test]
fn ollamas_dialect_is_refused_by_name() {
    let own_rope = gemma(2).set("gemma3.rope.global.freq_base", 1e6);
    let with_vision = GgufWriter::decoder("mistral3", 1).set("mistral3.vision.block_count", 24);
    for writer in [own_rope, with_vision, GgufWriter::decoder("gptoss", 1)] {
        assert_refused(writer.model(), Unsupported, &["Ollama", "llama.cpp's converter"]);
    }
}

#[test]
fn weights_that_layers_share_count_once() {
    for name in ["gemma4", "gemma4-e", "gemma4-moe", "lfm2", "mistral3", "smollm3"] {
        let file = fs::read(family(name, "hf/model.safetensors")).unwrap();
        let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
        // A layer's scale is a setting, and the router's weights are folded into its matrix.
        let others = ["vision", "multi_modal", "layer_scalar", "router.scale"];
        tensors.retain(|(name, _)| !others.iter().any(|part| name.contains(part)));
        let stored: usize =
            tensors.iter().map(|(_, it)| it.shape().iter().product::<usize>()).sum();
        for file in ["model.gguf", "hf"] {
            assert_eq!(load(family(name, file)).unwrap().parameters(), stored as u64, "{name}");
        }
    }
}

#[test]
fn gemma_4_reads_googles_older_settings_and_refuses_impossible_ones() {
    let older =
        json!({"per_layer_config": null, "global_head_dim": 512, "num_global_key_value_heads": 1});
    let model = with_config("gemma4", older).unwrap();
    let heads = model.layers.iter().map(attention).map(|block| [block.head_size, block.kv_heads]);
    assert_eq!(Vec::from_iter(heads), [[64, 2], [512, 1]]);

    let shared = |count: u32| with_config("gemma4-e", json!({"num_kv_shared_layers": count}));
    assert_refused(shared(5), Invalid, &["num_kv_shared_layers", "below the 5 layers"]);
    let first_full_shares = json!({"num_kv_shared_layers": 1});
    assert_refused(with_config("gemma4", first_full_shares), Invalid, &["layer 1 shares a cache"]);
}

#[test]
fn suppressed_tokens_are_read_from_the_generation_settings() {
    let copy = HfCopy::new().write("generation_config.json", r#"{"suppress_tokens": [7, 9]}"#);
    assert_eq!(copy.open().tokenizer().unwrap().suppressed_tokens(), [7, 9]);
}
