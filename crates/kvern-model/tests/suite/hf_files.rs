//! Hugging Face folders as different tools write them, and as failed downloads leave them.

use std::fs;

use kvern_model::ErrorKind::{Invalid, Io, NoVocabulary, Unsupported};
use kvern_model::{Model, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::{HfCopy, assert_refused, attention, parsed, plain, tiny_llama};

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn with_config(fields: Value) -> Result<Model> {
    HfCopy::new().set("config.json", fields).open().model()
}

/// The model in one file, less the tensor named `without` and with a four-byte `extra` one.
fn single_file(without: &str, extra: Option<(&str, Dtype)>) -> HfCopy {
    let files = SHARDS.map(|name| fs::read(tiny_llama("hf").join(name)).unwrap());
    let mut tensors: Vec<_> =
        files.iter().flat_map(|file| SafeTensors::deserialize(file).unwrap().tensors()).collect();
    tensors.retain(|(name, _)| name != without);
    tensors.extend(extra.map(|(name, dtype)| {
        (name.to_owned(), TensorView::new(dtype, vec![32 / dtype.bitsize()], &[0; 4]).unwrap())
    }));
    let copy = HfCopy::new().remove(INDEX).remove(SHARDS[0]).remove(SHARDS[1]);
    copy.write("model.safetensors", safetensors::serialize(tensors, None).unwrap())
}

#[test]
fn older_and_newer_rope_settings_agree() {
    let frequencies = |fields| {
        attention(&with_config(fields).unwrap().layers[0]).rope.inverse_frequencies().to_vec()
    };
    let mut llama3 = json!({
        "rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8192,
    });
    let older =
        frequencies(json!({ "rope_parameters": null, "rope_theta": 5e5, "rope_scaling": llama3 }));
    llama3["rope_theta"] = json!(5e5);
    assert_eq!(older, frequencies(json!({ "rope_parameters": llama3 })));
    assert_eq!(older[31], 5e5f64.powf(-31.0 / 32.0) / 32.0);

    let linear = frequencies(
        json!({ "rope_parameters": null, "rope_scaling": { "type": "linear", "factor": 4.0 } }),
    );
    assert_eq!((linear[0], linear[16]), (0.25, 0.0025));
}

#[test]
fn settings_that_would_change_the_maths_are_refused_by_name() {
    let cases = [
        (json!({ "model_type": "gpt2" }), "architecture gpt2"),
        (json!({ "hidden_act": "gelu" }), "hidden_act = gelu"),
        (json!({ "attention_bias": true }), "attention_bias"),
        (json!({ "mlp_bias": true }), "mlp_bias"),
        (json!({ "rope_interleaved": true }), "rope_interleaved"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } }), "dynamic"),
        (
            json!({ "rope_parameters": { "rope_type": "longrope" } }),
            "rope_parameters.rope_type = longrope",
        ),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "awq"),
        (json!({ "head_dim": 2_000_000_000 }), "head size"),
    ];
    for (fields, name) in cases {
        assert_refused(with_config(fields), Unsupported, &["config.json", name]);
    }
}

#[test]
fn a_config_that_disagrees_with_the_weights_is_refused() {
    assert_refused(
        with_config(json!({ "num_key_value_heads": 4 })),
        Invalid,
        &["k_proj", "[128, 96]", "[256, 96]"],
    );
    assert_refused(
        with_config(json!({ "num_hidden_layers": 1 })),
        Unsupported,
        &["model.layers.1."],
    );
    assert_refused(
        with_config(json!({ "hidden_size": "96" })),
        Invalid,
        &["config.json", "hidden_size"],
    );
}

#[test]
fn an_output_that_is_called_tied_is_kept_if_it_differs_as_in_transformers() {
    let tied = json!({ "tie_word_embeddings": true });
    let copy = single_file("", None).set("config.json", tied.clone());
    let model = copy.open().model().unwrap();
    let untied = HfCopy::new().open().model().unwrap();
    assert!(!model.tied_output && **model.output.data() == **untied.output.data());

    let file = std::fs::read(copy.path("model.safetensors")).unwrap();
    let stored = safetensors::SafeTensors::deserialize(&file).unwrap();
    let mut tensors = stored.tensors();
    tensors.retain(|(name, _)| name != "lm_head.weight");
    tensors.push(("lm_head.weight".into(), stored.tensor("model.embed_tokens.weight").unwrap()));
    let twice = single_file("", None)
        .set("config.json", tied)
        .write("model.safetensors", safetensors::serialize(tensors, None).unwrap());
    assert!(twice.open().model().unwrap().tied_output);
}

#[test]
fn a_tied_matrix_may_be_stored_under_either_name() {
    for without in ["lm_head.weight", "model.embed_tokens.weight"] {
        let copy =
            single_file(without, None).set("config.json", json!({ "tie_word_embeddings": true }));
        let model = copy.open().model().unwrap();
        assert!(model.tied_output);
        assert_eq!(model.output.data().as_ptr(), model.embedding.data().as_ptr());
    }
    assert_refused(
        single_file("lm_head.weight", None).open().model(),
        Invalid,
        &["lm_head.weight is missing"],
    );
}

#[test]
fn only_known_buffers_may_be_left_over() {
    let with = |name, dtype| single_file("", Some((name, dtype))).open().model();
    assert!(with("model.layers.0.self_attn.rotary_emb.inv_freq", Dtype::F32).is_ok());
    assert_refused(
        with("model.layers.0.self_attn.q_proj.bias", Dtype::F32),
        Unsupported,
        &["q_proj.bias"],
    );
    assert_refused(with("qweight", Dtype::I32), Unsupported, &["qweight", "I32"]);
}

#[test]
fn an_incomplete_download_names_the_file() {
    let model = |copy: HfCopy| copy.open().model();
    assert_refused(model(HfCopy::new().remove(SHARDS[1])), Io, &[SHARDS[1], "missing"]);
    assert_refused(model(HfCopy::new().remove(INDEX)), Io, &[INDEX]);
    assert_refused(model(HfCopy::new().remove("config.json")), Io, &["config.json"]);
    assert_refused(
        model(HfCopy::new().write("config.json", "{\"model_")),
        Invalid,
        &["config.json", "truncated"],
    );
    let unfinished = single_file("", None).remove("model.safetensors");
    assert_refused(
        model(unfinished.write("model.safetensors.crdownload", "")),
        Io,
        &["model.safetensors.crdownload has not finished"],
    );
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    assert_refused(
        model(HfCopy::new().write(SHARDS[0], pointer)),
        Invalid,
        &[SHARDS[0], "Git LFS"],
    );
    let shard = fs::read(tiny_llama("hf").join(SHARDS[0])).unwrap();
    for len in [0, 5, 100, shard.len() - 1] {
        assert_refused(
            model(HfCopy::new().write(SHARDS[0], &shard[..len])),
            Invalid,
            &[SHARDS[0], "truncated"],
        );
    }

    let copy = HfCopy::new().remove("tokenizer.json");
    assert_refused(copy.open().tokenizer(), NoVocabulary, &["tokenizer.json"]);
    assert!(copy.open().model().is_ok());
}

#[test]
fn an_index_cannot_point_outside_its_folder() {
    let copy = HfCopy::new().set(INDEX, json!({ "weight_map": { "x": "../other.safetensors" } }));
    assert_refused(copy.open().model(), Invalid, &[INDEX, "../other.safetensors"]);
}

#[test]
fn a_config_may_have_a_byte_order_mark_but_must_be_utf8() {
    let config = fs::read_to_string(tiny_llama("hf/config.json")).unwrap();
    let from_windows = format!("\u{feff}{}", config.replace('\n', "\r\n"));
    assert!(HfCopy::new().write("config.json", &from_windows).open().model().is_ok());
    let utf16: Vec<_> = from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_refused(
        HfCopy::new().write("config.json", utf16).open().model(),
        Invalid,
        &["config.json", "in UTF-16", "UTF-8"],
    );
}

#[test]
fn merges_may_be_strings_under_a_version_line() {
    let older = HfCopy::new().edit("tokenizer.json", |file| {
        let pairs: Vec<[String; 2]> =
            serde_json::from_value(file["model"]["merges"].take()).unwrap();
        let lines = pairs.iter().map(|pair| pair.join(" "));
        file["model"]["merges"] = ["#version: 0.2".to_owned()].into_iter().chain(lines).collect();
    });
    let tokens = |copy: HfCopy| plain(&copy.open().tokenizer().unwrap(), "at the weather");
    assert_eq!(tokens(older), tokens(HfCopy::new()));
}

#[test]
fn tokens_may_be_added_in_the_tokenizer_config_alone() {
    let token = |content| json!({ "content": content, "special": true });
    let added =
        json!({ "added_tokens_decoder": { "2": token("<|turn|>"), "320": token("<|new|>") } });
    let tokenizer = HfCopy::new().set("tokenizer_config.json", added).open().tokenizer().unwrap();
    assert_eq!(parsed(&tokenizer, "<|turn|><|new|>"), [2, 320]);
    assert!(tokenizer.is_control(320));
}

#[test]
fn a_small_tokenizer_cannot_expand_without_bound() {
    let with = |pointer, value| {
        let change = |file: &mut Value| *file.pointer_mut(pointer).unwrap() = value;
        HfCopy::new().edit("tokenizer.json", change).open().tokenizer()
    };
    let pattern = json!(r"\p{L}".repeat(2000));
    let long_pattern = with("/pre_tokenizer/pretokenizers/0/pattern/Regex", pattern);
    assert_refused(long_pattern, Unsupported, &["pattern", "8192"]);
    let many_ids = with("/post_processor/special_tokens/<|begin|>/ids", json!(vec![0; 65]));
    assert_refused(many_ids, Invalid, &["post_processor.single", "64"]);
    assert_refused(with("/added_tokens/3/id", json!(1u64 << 40)), Invalid, &["1099511627776"]);
}

#[test]
fn numbers_may_be_written_as_python_writes_them() {
    let config = fs::read_to_string(tiny_llama("hf/config.json")).unwrap();
    let with = |fields| {
        let start = config.trim_end().trim_end_matches('}');
        HfCopy::new().write("config.json", format!("{start}, {fields} }}"))
    };
    let copy = with(r#""limits": [NaN, -Infinity], "note": "\" NaN", "eos_token_id": 7.0"#);
    assert_eq!(copy.open().model().unwrap().width, 96);
    assert!(copy.open().tokenizer().unwrap().is_end_of_generation(7));
    let read = with(r#""rms_norm_eps": Infinity"#).open().model();
    assert_refused(read, Invalid, &["rms_norm_eps", "Infinity"]);
}
