//! What Qwen4's files may say, and what is refused. Its logits are checked in the `kvern` crate.

use std::fs;

use kvern_formats::Activation;
use kvern_model::ErrorKind::{Invalid, Unsupported};
use kvern_model::{Mixer, Model, Result};
use serde_json::json;

use crate::gguf_writer::open_bytes;
use crate::support::{assert_refused, attention, family, load, reconfigured, with_config};

/// The GGUF, with other bytes at an offset from the end of one of its keys.
fn patched(key: &str, offset: usize, new: &[u8]) -> Result<Model> {
    let mut bytes = fs::read(family("qwen4", "model.gguf")).unwrap();
    let start = bytes.windows(key.len()).position(|found| found == key.as_bytes()).unwrap();
    bytes[start + key.len() + offset..][..new.len()].copy_from_slice(new);
    open_bytes(&bytes)?.model()
}

/// A value follows its key and its type. An array also has its items' type and their number.
const VALUE: usize = 4;
const FIRST_ITEM: usize = 16;

#[test]
fn both_formats_have_the_same_table_which_is_not_counted_as_weights() {
    let [gguf, hf] = ["model.gguf", "hf"].map(|file| load(family("qwen4", file)).unwrap());
    let [first, second] = [&gguf, &hf].map(|model| &model.layers[2].ngrams.as_ref().unwrap().table);
    assert!(first.constants().eq(second.constants()) && first.sample().eq(second.sample()));
    assert_eq!(gguf.parameters(), hf.parameters());
    let (matrices, _) = gguf.weights();
    assert!(matrices.iter().all(|matrix| matrix.rows() < 800), "the table has 896 rows");
    assert!(matrices.iter().all(|matrix| matrix.data().mapping().is_some()));
}

#[test]
fn qwen4s_own_model_type_has_default_sizes_for_its_indexer() {
    let without_budget = |model_type: &str| {
        let copy = reconfigured("qwen4", json!({})).edit("config.json", |config| {
            config["text_config"].as_object_mut().unwrap().remove("indexer_budget");
            config["model_type"] = model_type.into();
        });
        copy.open().model()
    };
    let model = without_budget("qwen4_moe").unwrap();
    assert_eq!(attention(&model.layers[1]).indexer.as_ref().unwrap().budget, 512);
    assert_refused(without_budget("qwen4_exp"), Invalid, &["indexer_budget", "missing"]);
}

#[test]
fn the_delta_nets_gate_is_silu_unless_the_settings_say_otherwise() {
    let model = with_config("qwen4", json!({ "output_gate_type": null })).unwrap();
    let Mixer::DeltaNet(block) = &model.layers[0].mixer else { panic!("it is a delta net") };
    assert_eq!(block.gate_activation, Activation::Silu);
}

#[test]
fn settings_that_kvern_cannot_honour_are_refused_by_name() {
    for (key, value, kind) in [
        ("indexer_compress_ratio", json!(8), Unsupported),
        ("indexer_kv_heads", json!(2), Unsupported),
        ("indexer_head_dim", json!(48), Unsupported),
        ("indexer_budget", json!(50), Unsupported),
        ("indexer_budget", json!(1 << 30), Unsupported),
        ("hc_count", json!(1 << 30), Unsupported),
        ("output_gate_type", json!("tanh"), Unsupported),
        ("ngram_size", json!(1), Unsupported),
        ("ple_layer_ids", json!([0]), Invalid),
        ("ple_layer_ids", json!([4]), Invalid),
        ("ple_embed_dim", json!(33), Invalid),
        ("eos_token_id", json!(null), Invalid),
    ] {
        assert_refused(with_config("qwen4", json!({ key: value })), kind, &[key]);
    }
    assert_refused(with_config("qwen4", json!({ "ple_layer_ids": [] })), Unsupported, &["ple."]);
    assert_refused(with_config("qwen4", json!({ "hc_lowrank": 9 })), Invalid, &["mix_weight_down"]);
}

#[test]
fn a_gguf_whose_hash_would_leave_the_table_or_whose_attention_is_dense_is_refused() {
    let table = ["per_layer_token_embd.weight", "cannot take rows"];
    for (key, value) in [("ple.head_offsets", u64::MAX), ("ple.head_vocab_sizes", 0)] {
        assert_refused(patched(key, FIRST_ITEM, &value.to_le_bytes()), Invalid, &table);
    }
    assert_refused(patched("ple.layers", FIRST_ITEM, &[3]), Invalid, &["ple.layers"]);
    assert_refused(patched("ple.ngram_size", VALUE, &[4]), Invalid, &["ple.layer_multipliers"]);
    let dense = patched("compress_ratios", FIRST_ITEM + 4, &[0]);
    assert_refused(dense, Unsupported, &["compress_ratios", "0 in layer 1"]);
}
