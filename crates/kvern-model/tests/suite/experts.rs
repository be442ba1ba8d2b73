//! How mixtures are taken from files, and which are refused. Their logits are checked in the
//! `kvern` crate.

use std::fs;

use kvern_formats::{Gating, Matrix, Mixture, WeightType};
use kvern_model::ErrorKind::{Invalid, Unsupported};
use kvern_model::Model;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::gguf_writer::{Field, GgufWriter, WIDTH};
use crate::support::{HfCopy, assert_refused, attention, family, load, with_config};

const EXPERTS: u64 = 3;
const HIDDEN: u64 = 128;

/// A Mixtral with its router, but no experts yet.
fn routed() -> GgufWriter {
    GgufWriter::llama()
        .set("llama.expert_count", EXPERTS as u32)
        .set("llama.expert_used_count", 2)
        .set("llama.feed_forward_length", HIDDEN as u32)
        .without("blk.0.ffn_gate.weight")
        .without("blk.0.ffn_up.weight")
        .without("blk.0.ffn_down.weight")
        .in_layers(1, &["ffn_gate_inp"], &[EXPERTS, WIDTH])
}

fn stacked() -> GgufWriter {
    routed().in_layers(1, &["ffn_gate_exps", "ffn_up_exps"], &[EXPERTS, HIDDEN, WIDTH]).in_layers(
        1,
        &["ffn_down_exps"],
        &[EXPERTS, WIDTH, HIDDEN],
    )
}

fn separate() -> GgufWriter {
    (0..EXPERTS).fold(routed(), |writer, expert| {
        let [gate, up, down] = ["gate", "up", "down"].map(|name| format!("ffn_{name}.{expert}"));
        writer.in_layers(1, &[&gate, &up], &[HIDDEN, WIDTH]).in_layers(
            1,
            &[&down],
            &[WIDTH, HIDDEN],
        )
    })
}

fn mixture(model: &Model) -> &Mixture {
    model.layers[0].feed_forward.experts.as_ref().unwrap()
}

fn routed_matrices(model: &Model) -> impl Iterator<Item = &Matrix> {
    let mixtures = model.layers.iter().filter_map(|layer| layer.feed_forward.experts.as_ref());
    mixtures.flat_map(|it| [&it.gate, &it.up, &it.down]).flat_map(|stack| stack.matrices())
}

fn decoded(matrix: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; matrix.rows() * matrix.cols()];
    matrix.ty().decode(matrix.data(), &mut values);
    values
}

/// A family's folder, whose tensors `change` has altered.
fn with_tensors(name: &str, change: impl FnOnce(&mut Vec<(String, TensorView)>)) -> HfCopy {
    let file = fs::read(family(name, "hf/model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    change(&mut tensors);
    let changed = safetensors::serialize(tensors, None).unwrap();
    HfCopy::of(&family(name, "hf")).write("model.safetensors", changed)
}

#[test]
fn experts_stay_in_the_file_and_all_are_counted() {
    for name in ["granitemoe", "mixtral", "qwen3moe", "qwen35moe"] {
        for file in ["model.gguf", "hf"] {
            let model = load(family(name, file)).unwrap();
            assert!(mixture(&model).matrices().all(|matrix| matrix.data().mapping().is_some()));
        }
    }
    let dense = GgufWriter::llama().model().unwrap().parameters() - 3 * WIDTH * WIDTH;
    for writer in [stacked(), separate()] {
        let model = writer.model().unwrap();
        assert_eq!(model.parameters(), dense + EXPERTS * (3 * HIDDEN + 1) * WIDTH);
        assert_eq!(model.weight_bytes(), 4 * model.parameters());
    }
}

#[test]
fn qwens_experts_may_be_fused_in_safetensors() {
    let plain = load(family("qwen3moe", "hf")).unwrap();
    let mut fused = Vec::new();
    for (index, layer) in plain.layers.iter().enumerate() {
        let Mixture { gate, up, down, .. } = layer.feed_forward.experts.as_ref().unwrap();
        let pairs = gate.matrices().iter().zip(up.matrices());
        let gate_up = pairs.flat_map(|(gate, up)| [gate.data().to_vec(), up.data().to_vec()]);
        let down = down.matrices().iter().flat_map(|down| down.data().to_vec());
        let name = |name| format!("model.layers.{index}.mlp.experts.{name}");
        fused.push((name("gate_up_proj"), [5, 64, 32], Vec::from_iter(gate_up.flatten())));
        fused.push((name("down_proj"), [5, 32, 32], down.collect()));
    }
    let copy = with_tensors("qwen3moe", |tensors| {
        tensors.retain(|(name, _)| !name.contains(".experts."));
        for (name, shape, data) in fused {
            tensors.push((name, TensorView::new(Dtype::F16, shape.into(), data.leak()).unwrap()));
        }
    });
    let values = |model: &Model| Vec::from_iter(mixture(model).matrices().map(decoded));
    assert_eq!(values(&copy.open().model().unwrap()), values(&plain));
}

#[test]
fn gpt_osss_experts_become_the_converters_from_either_form() {
    let [gguf, packed, unpacked] =
        ["model.gguf", "hf", "hf-unpacked"].map(|file| load(family("gpt-oss", file)).unwrap());
    assert_eq!(mixture(&packed).gate.ty(), WeightType::Mxfp4);
    for (packed, gguf) in routed_matrices(&packed).zip(routed_matrices(&gguf)) {
        assert_eq!(packed.data()[..], gguf.data()[..]);
    }
    for model in [&packed, &unpacked] {
        let values = |model: &Model| Vec::from_iter(routed_matrices(model).map(decoded));
        assert_eq!(values(model), values(&gguf));
        assert!(mixture(model).biases().eq(mixture(&gguf).biases()));
        assert_eq!(model.parameters(), gguf.parameters());
    }
    let tighter = with_config("gpt-oss", json!({ "swiglu_limit": 3.0 })).unwrap();
    assert_eq!(mixture(&tighter).gating, Gating::Clamped { limit: 3.0 });
}

#[test]
fn nvfp4s_scales_reach_their_matrices() {
    let nvfp4 = |writer: GgufWriter, name: &str, shape: &[u64]| {
        let values = shape.iter().product::<u64>() as usize;
        let len = WeightType::Nvfp4.row_bytes(values).unwrap();
        writer.tensor(name, shape, WeightType::Nvfp4.ggml_id(), len)
    };
    let writer = || {
        let writer = nvfp4(stacked(), "blk.0.attn_k.weight", &[WIDTH, WIDTH]);
        nvfp4(writer, "blk.0.ffn_up_exps.weight", &[EXPERTS, HIDDEN, WIDTH])
            .values("blk.0.attn_k.scale", &[1], &[0.5])
            .values("blk.0.attn_k.input_scale", &[1], &[9.0])
            .values("blk.0.ffn_up_exps.scale", &[EXPERTS], &[2.0, 3.0, 4.0])
            .values("blk.0.ffn_up_exps.input_scale", &[EXPERTS], &[9.0; 3])
    };
    let model = writer().model().unwrap();
    assert_eq!(attention(&model.layers[0]).key.matrix.scale(), 0.5);
    let scales = mixture(&model).up.matrices().iter().map(Matrix::scale);
    assert_eq!(Vec::from_iter(scales), [2.0, 3.0, 4.0]);

    for (name, values) in [
        ("blk.0.ffn_up_exps.scale", &[2.0, 3.0][..]),
        ("blk.0.attn_k.scale", &[f32::NAN]),
        ("blk.0.attn_q.scale", &[2.0]),
    ] {
        let wrong = writer().values(name, &[values.len() as u64], values);
        assert_refused(wrong.model(), Invalid, &[name]);
    }
}

#[test]
fn counts_and_shapes_that_disagree_are_refused_naming_the_tensor() {
    for (name, shape) in [
        ("ffn_gate_inp", &[EXPERTS + 1, WIDTH][..]),
        ("ffn_gate_exps", &[EXPERTS - 1, HIDDEN, WIDTH]),
        ("ffn_up_exps", &[EXPERTS * HIDDEN, WIDTH]),
        ("ffn_down_exps", &[EXPERTS, HIDDEN, WIDTH]),
    ] {
        assert_refused(stacked().in_layers(1, &[name], shape).model(), Invalid, &[name, "shape"]);
    }
    let half_fused = routed().in_layers(1, &["ffn_gate_up_exps"], &[EXPERTS, HIDDEN, WIDTH]);
    assert_refused(half_fused.model(), Invalid, &["blk.0.ffn_gate_up_exps.weight", "shape"]);
    assert_refused(routed().model(), Invalid, &["blk.0.ffn_gate_exps.weight is missing"]);

    let one_less = separate().without("blk.0.ffn_up.2.weight");
    assert_refused(one_less.model(), Invalid, &["blk.0.ffn_up.2.weight is missing"]);
    let one_more = separate().in_layers(1, &["ffn_up.3"], &[HIDDEN, WIDTH]);
    assert_refused(one_more.model(), Unsupported, &["blk.0.ffn_up.3.weight"]);
    let half = (2 * HIDDEN * WIDTH) as usize;
    let mixed = separate().tensor("blk.0.ffn_up.1.weight", &[HIDDEN, WIDTH], 1, half);
    assert_refused(mixed.model(), Invalid, &["blk.0.ffn_up.", "expert 1"]);

    for (name, fields, tensor) in [
        ("qwen3moe", json!({ "num_local_experts": 4 }), "mlp.gate.weight"),
        ("qwen3moe", json!({ "moe_intermediate_size": 2_000_000_000 }), "experts.0.gate_proj"),
        ("qwen35moe", json!({ "shared_expert_intermediate_size": 32 }), "shared_expert.gate_proj"),
        ("granitemoe", json!({ "intermediate_size": 64 }), "input_linear.weight"),
        ("gpt-oss", json!({ "intermediate_size": 2_000_000_000 }), "gate_up_proj_bias"),
    ] {
        assert_refused(with_config(name, fields), Invalid, &[tensor, "shape"]);
    }
}

#[test]
fn gpt_osss_blocks_need_their_scales() {
    const SCALES: &str = "model.layers.1.mlp.experts.down_proj_scales";
    let with_scales = |view: Option<TensorView<'static>>| {
        let copy = with_tensors("gpt-oss", |tensors| {
            tensors.retain(|(name, _)| name != SCALES);
            tensors.extend(view.map(|view| (SCALES.to_owned(), view)));
        });
        copy.open().model()
    };
    assert_refused(with_scales(None), Invalid, &[SCALES, "missing"]);
    let short = TensorView::new(Dtype::U8, vec![4, 64, 1], &[0; 256]).unwrap();
    assert_refused(with_scales(Some(short)), Invalid, &[SCALES, "shape"]);
    let floats = TensorView::new(Dtype::F16, vec![5, 64, 1], &[0; 640]).unwrap();
    assert_refused(with_scales(Some(floats)), Invalid, &[SCALES, "U8"]);
}

#[test]
fn absurd_counts_are_refused_by_name() {
    let with = |count: u32, used: u32| {
        stacked().set("llama.expert_count", count).set("llama.expert_used_count", used).model()
    };
    assert_refused(with(2_000_000_000, 2), Unsupported, &["expert_count", "1024"]);
    assert_refused(with(u32::MAX, 2), Invalid, &["expert_count"]);
    assert_refused(with(3, 0), Invalid, &["expert_used_count"]);
    assert_refused(with(3, 4), Invalid, &["expert_used_count", "3 experts"]);
    assert_refused(with(64, 32), Unsupported, &["expert_used_count", "31"]);
    let dense = GgufWriter::decoder("qwen2", 1).set("qwen2.expert_count", 8);
    assert_refused(dense.model(), Unsupported, &["qwen2.expert_count"]);
    assert_refused(
        GgufWriter::decoder("qwen3moe", 1).model(),
        Invalid,
        &["expert_count is missing"],
    );
}

#[test]
fn other_ways_to_route_are_refused_by_name() {
    let cases: [(_, Field); 6] = [
        ("llama.expert_gating_func", 2.into()),
        ("llama.expert_weights_scale", 2.5.into()),
        ("llama.expert_weights_norm", false.into()),
        ("llama.expert_group_count", 3.into()),
        ("llama.leading_dense_block_count", 1.into()),
        ("llama.swiglu_clamp_exp", 7.0.into()),
    ];
    for (key, value) in cases {
        assert_refused(stacked().set(key, value).model(), Unsupported, &[key]);
    }
    for (name, key, value) in [
        ("qwen3moe", "norm_topk_prob", json!(false)),
        ("qwen3moe", "mlp_only_layers", json!([0])),
        ("qwen3moe", "decoder_sparse_step", json!(2)),
        ("qwen3moe", "quantization_config", json!({ "quant_method": "mxfp4" })),
        ("gpt-oss", "swiglu_alpha", json!(1.0)),
        ("gpt-oss", "attention_bias", json!(false)),
    ] {
        assert_refused(with_config(name, json!({ key: value })), Unsupported, &[key]);
    }
}
