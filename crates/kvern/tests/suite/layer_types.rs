//! Layers with cache types of their own.

use kvern::CacheType::{self, *};
use kvern::{LayerTypes, Model, Session, SessionOptions};

use crate::support::*;

fn with_rules(ty: CacheType, rules: &[&str]) -> SessionOptions {
    let mut options = options(ty, ty);
    options.layer_types = rules.iter().map(|rule| rule.parse().unwrap()).collect();
    options
}

fn logits(model: &Model, options: &SessionOptions, tokens: &[u32]) -> Vec<f32> {
    let (mut session, sequence) = start(model, cpu(), options);
    all_logits(&mut session, sequence, tokens, 512)
}

#[test]
fn each_layer_takes_the_last_rule_that_covers_it() {
    // Layers 0 and 2 have windows.
    let family = Family::new("gemma3");
    let run = |options: SessionOptions| logits(&family.model(), &options, &family.tokens[..300]);
    assert_eq!(run(with_rules(Kv2, &["0-2=q8_0/kv4"])), run(options(Q8_0, Kv4)));
    let mixed = run(with_rules(Kv4, &["swa=f16"]));
    assert_eq!(run(with_rules(Kv2, &["0-2=f16", "1=kv4"])), mixed);
    assert!(mixed != run(options(Kv4, Kv4)) && mixed != run(options(F16, F16)));
}

#[test]
fn mixed_types_are_planned_and_agree_on_every_device() {
    let (model, (tokens, _)) = (tiny_model(), expected());
    let mut mixed = with_rules(Kv4, &["0=f16"]);
    mixed.context = Some(512);
    let bytes =
        |options: &SessionOptions| kvern::plan(&model, cpu(), options).unwrap().memory.cache;
    let [dense, sealed] = [F16, Kv4].map(|ty| {
        let mut options = options(ty, ty);
        options.context = Some(512);
        bytes(&options)
    });
    assert_eq!(2 * bytes(&mixed), dense + sealed);

    let on_cpu = logits(&model, &mixed, &tokens);
    for gpu in devices().skip(1) {
        let (mut session, sequence) = start(&model, gpu, &mixed);
        assert_close(&all_logits(&mut session, sequence, &tokens, 512), &on_cpu, 0.03, "the GPU");
    }
}

#[test]
fn gpt_osss_windows_are_exact_unless_they_are_named_and_that_lowers_the_loss() {
    let family = Family::new("gpt-oss");
    let model = family.load("hf-unpacked");
    assert_eq!(options(Kv4, F32).exceptional_layers(&model), [(0, [F16, F32])]);
    assert_eq!(with_rules(Kv4, &["swa=kv4"]).exceptional_layers(&model), []);
    let exact = logits(&model, &options(F32, F32), &family.tokens);
    let [usual, sealed] = [&[][..], &["swa=kv4"]].map(|rules| {
        relative_error(&logits(&model, &with_rules(Kv4, rules), &family.tokens), &exact)
    });
    assert!(usual < 0.8 * sealed, "{usual} against {sealed}");
}

#[test]
fn a_saved_state_opens_only_under_the_same_layers_types() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model, (tokens, _)) = (folder.path().join("a"), tiny_model(), expected());
    let (mut session, sequence) = start(&model, cpu(), &with_rules(Kv4, &["0=f16"]));
    session.feed(sequence, &tokens[..300]).unwrap();
    session.save(sequence, &path).unwrap();
    let expected = session.feed(sequence, &tokens[300..]).unwrap().to_vec();

    let (mut same, sequence) = start(&model, cpu(), &with_rules(Kv4, &["0-1=f16", "1=kv4"]));
    same.restore(sequence, &path).unwrap();
    assert_eq!(same.feed(sequence, &tokens[300..]).unwrap(), expected);
    let version_1 = fixture("../saved-state/v1-llama-kv4-kv4.kvs");
    // The first two files would be just as large.
    for (rules, path) in
        [(&["1=f16"][..], &path), (&["0=bf16"], &path), (&[], &path), (&["0=f16"], &version_1)]
    {
        let (mut other, sequence) = start(&model, cpu(), &with_rules(Kv4, rules));
        let error = other.restore(sequence, path).unwrap_err().to_string();
        assert!(error.contains("cache types for some layers"), "{error}");
    }
}

#[test]
fn a_rule_that_is_malformed_or_would_do_nothing_is_refused() {
    for text in ["f16", "=f16", "a=f16", "3-1=f16", "-1=f16", "1-=f16"] {
        let error = text.parse::<LayerTypes>().unwrap_err().to_string();
        assert!(error.contains("LAYERS=TYPE") && error.contains(text), "{error}");
    }
    assert!("0=kv4/kv9".parse::<LayerTypes>().unwrap_err().to_string().contains("kv9"));
    let model = Family::new("qwen35").model();
    for (rule, cause) in
        [("1-3=f16", "0 to 2"), ("0=f16", "store no keys"), ("swa=f16", "no layer has one")]
    {
        let error = Session::new(&model, cpu(), &with_rules(Kv4, &[rule])).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
