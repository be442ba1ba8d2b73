//! A sequence goes to a file, and comes back on any device or is refused by name.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use kvern::CacheType::{self, *};
use kvern::formats::{Activation, MatrixStack, Rope};
use kvern::{Device, Error, Model, ModelFiles, RopeOptions, SequenceId, Session};

use crate::requests::{models, text};
use crate::support::*;

fn saved(
    model: &Model,
    device: &Device,
    types: [CacheType; 2],
    path: &Path,
) -> (Session, SequenceId) {
    let (mut session, sequence) = start(model, device, &options(types[0], types[1]));
    session.feed(sequence, &text(0, 300)).unwrap();
    let size = session.save(sequence, path).unwrap();
    assert_eq!((size.tokens, size.bytes), (300, fs::metadata(path).unwrap().len()));
    (session, sequence)
}

#[test]
fn every_type_goes_on_exactly_and_carries_nothing_of_other_sequences() {
    let folder = tempfile::tempdir().unwrap();
    let [path, other] = ["a", "b"].map(|name| folder.path().join(name));
    let pairs = CacheType::ALL.iter().map(|&ty| [ty; 2]).chain([[Kv4, F16], [Q8_0, Kv3]]);
    let cases = pairs.map(|types| (tiny_model(), types));
    for (model, types) in cases.chain(models().skip(1).map(|model| (model, [Kv4; 2]))) {
        let (mut session, sequence) = saved(&model, cpu(), types, &path);
        let expected = session.feed(sequence, &text(1, 100)).unwrap().to_vec();

        let (mut used, sequence) = start(&model, cpu(), &options(types[0], types[1]));
        used.feed(sequence, &text(2, 511)).unwrap();
        used.truncate(sequence, 0).unwrap();
        used.feed(sequence, &text(0, 300)).unwrap();
        used.save(sequence, &other).unwrap();
        assert!(fs::read(&path).unwrap() == fs::read(&other).unwrap(), "{types:?}");

        let second = used.add_sequence().unwrap();
        used.restore(second, &path).unwrap();
        assert_eq!(used.feed(second, &text(1, 100)).unwrap(), expected, "{types:?}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2, "no draft is left");
}

#[test]
fn a_file_moves_between_devices_and_a_prompt_sent_again_costs_its_last_page() {
    let (Some(gpu), folder) = (gpu(), tempfile::tempdir().unwrap()) else { return };
    let (path, models) = (folder.path().join("a"), Vec::from_iter(models()));
    for model in affordable(gpu, &models, &models[2..3]) {
        for (from, to) in [(cpu(), gpu), (gpu, cpu())] {
            let expected = saved(model, from, [Kv4; 2], &path).0.logits().next().unwrap().to_vec();
            let (mut session, sequence) = start(model, to, &options(Kv4, Kv4));
            session.restore(sequence, &path).unwrap();
            let reused = session.reuse_prefix(sequence, &text(0, 300)).unwrap();
            assert!(reused >= 256, "{}: {reused}", model.architecture);
            let found = session.feed(sequence, &text(0, 300)[reused..]).unwrap();
            assert_close(found, &expected, 0.03, &model.architecture);
        }
    }
}

#[track_caller]
fn assert_refused(model: &Model, ty: CacheType, path: &Path, cause: &str) {
    let mut options = options(ty, Kv4);
    options.context = Some(if cause.contains("context") { 200 } else { 512 });
    let (mut session, sequence) = start(model, cpu(), &options);
    session.feed(sequence, &[9, 10]).unwrap();
    let error = session.restore(sequence, path).unwrap_err();
    assert!(
        matches!(error, Error::SavedState { .. }) && error.to_string().contains(cause),
        "{error}"
    );
    assert_eq!(session.tokens(sequence).unwrap(), [9, 10]);
}

#[test]
fn another_model_type_or_context_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path().join("a"), tiny_model());
    saved(&model, cpu(), [Kv4; 2], &path);
    assert_refused(&model, Kv3, &path, "kv4 (keys) and kv4 (values), not kv3 and kv4");
    assert_refused(&model, Kv4, &path, "300 tokens do not fit a context of 200");
    assert_refused(&Family::new("qwen2").model(), Kv4, &path, "another model");

    let mut tuned = model.clone();
    attention(&mut tuned.layers[1].mixer).output = matrix(model.width, 256, |_, _| 0.01);
    assert_refused(&tuned, Kv4, &path, "another model");
    let mut stretched = model.clone();
    let rope = &mut attention(&mut stretched.layers[0].mixer).rope;
    *rope = Rope::new(rope.pairing(), rope.inverse_frequencies().iter().map(|f| f / 2.0).collect());
    assert_refused(&stretched, Kv4, &path, "RoPE");
}

#[test]
fn any_change_to_the_arithmetic_is_refused_but_not_one_in_the_last_bit() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path().join("a"), Family::new("gemma3").model());
    saved(&model, cpu(), [Kv4; 2], &path);
    fn norm(model: &mut Model) -> &mut [f32] {
        Arc::make_mut(&mut model.layers[1].feed_forward.norm.weight)
    }
    type Change = fn(&mut Model);
    let changes: [(Change, &str); 9] = [
        (|it| it.layers[1].feed_forward.norm.epsilon *= 10.0, "epsilons"),
        (|it| it.layers.swap(0, 1), "another model"),
        (|it| it.layers[0].feed_forward.activation = Activation::Silu, "activations"),
        (|it| attention(&mut it.layers[0].mixer).window = Some(101), "windows"),
        (|it| attention(&mut it.layers[0].mixer).scale *= 1.001, "attention scales"),
        (|it| it.embedding_scale *= 1.001, "scales in the embedding"),
        (|it| norm(it)[0] *= -1.0, "norms in layer 1"),
        (|it| norm(it).swap(0, 1), "norms in layer 1"),
        (
            |it| {
                let block = &mut it.layers[0].feed_forward;
                std::mem::swap(&mut block.gate, &mut block.up);
            },
            "another model",
        ),
    ];
    for (change, cause) in changes {
        let mut changed = model.clone();
        change(&mut changed);
        assert_refused(&changed, Kv4, &path, cause);
    }
    let mut rounded = model.clone();
    norm(&mut rounded).iter_mut().for_each(|weight| *weight = weight.next_up());
    let (mut session, sequence) = start(&rounded, cpu(), &options(Kv4, Kv4));
    assert_eq!(session.restore(sequence, &path).unwrap().tokens, 300);
}

#[test]
fn a_save_clears_the_drafts_of_killed_ones_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, contents: &[u8]| {
        fs::write(folder.path().join(name), contents).unwrap();
        fs::File::options().write(true).open(folder.path().join(name)).unwrap()
    };
    file(".kvern-killed", b"KVERNSEQ and a part");
    file(".kvern-empty1", b"").set_modified(std::time::UNIX_EPOCH).unwrap();
    let being_written = file(".kvern-active", b"KVERNSEQ");
    being_written.lock().unwrap();
    file(".kvern-newest", b"");
    file(".kvern-config", b"a user's file");
    file("other", b"KVERNSEQ");
    saved(&tiny_model(), cpu(), [Kv4; 2], &folder.path().join("a"));
    let mut names =
        Vec::from_iter(fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()));
    names.sort();
    assert_eq!(names, [".kvern-active", ".kvern-config", ".kvern-newest", "a", "other"]);
}

#[test]
fn a_mixture_is_known_by_its_experts_its_routing_and_its_yarn() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a");
    for name in ["qwen3moe", "qwen35moe"] {
        let files = ModelFiles::open(Family::path(name, "model.gguf")).unwrap();
        let model = files.model().unwrap();
        saved(&model, cpu(), [Kv4; 2], &path);
        let (mut session, sequence) = start(&files.model().unwrap(), cpu(), &options(Kv4, Kv4));
        assert_eq!(session.restore(sequence, &path).unwrap().tokens, 300);

        let mut tuned = model.clone();
        let up = &mut tuned.layers[0].feed_forward.experts.as_mut().unwrap().up;
        let mut experts = up.matrices().to_vec();
        experts[3] = experts[2].clone();
        *up = MatrixStack::new(experts).unwrap();
        assert_refused(&tuned, Kv4, &path, "another model");
        let mut wider = model.clone();
        wider.layers[0].feed_forward.experts.as_mut().unwrap().router.used += 1;
        assert_refused(&wider, Kv4, &path, "experts");

        let mut changes = [(); 3].map(|()| RopeOptions::default());
        changes[0].scale = Some(4.1);
        changes[1].yarn_orig_ctx = Some(256);
        changes[2].yarn_attn_factor = Some(1.01);
        for rope in changes {
            assert_refused(&files.model_with_rope(&rope).unwrap(), Kv4, &path, "RoPE");
        }
    }
}

#[test]
fn a_damaged_file_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path().join("a"), tiny_model());
    saved(&model, cpu(), [Kv4; 2], &path);
    let good = fs::read(&path).unwrap();
    let body = &good[..good.len() - 4];
    let with = |at: usize, new: &[u8]| [&body[..at], new, &body[at + new.len()..]].concat();
    let summed = |body: Vec<u8>| [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat();
    let sums = 12 + 4 + model.name.len() + 2 * (4 + 3) + 2 * 4;
    let tokens = sums + 4 + 8 * usize::from(body[sums]);
    for (bytes, cause) in [
        (Vec::new(), "not a sequence that kvern saved"),
        (good[..10].to_vec(), "cut short"),
        (good[..good.len() / 2].to_vec(), "checksum"),
        ([&with(2000, &[!body[2000]])[..], &good[body.len()..]].concat(), "checksum"),
        (summed(with(8, &[3])), "format version 3, and this kvern reads 1 to 2"),
        (summed(with(sums, &[255; 4])), "cut short"),
        (summed(with(sums + 4, &f64::NAN.to_le_bytes())), "other scales in the embedding"),
        (summed(with(12, &[255; 4])), "4294967295 bytes in a name"),
        (summed(with(tokens, &[255; 4])), "cut short"),
        (summed(with(tokens + 4, &[255; 4])), "token 4294967295"),
        (summed(with(body.len() - 2, &[0, 0x7c])), "not finite"),
        (summed([body, &[0; 4]].concat()), "its tokens take"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(&model, Kv4, &path, cause);
    }
    assert_refused(&model, Kv4, folder.path(), "not a file");
}

#[test]
fn a_save_that_fails_names_the_file_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let (mut session, sequence) = start(&tiny_model(), cpu(), &options(Kv4, Kv4));
    fs::create_dir(folder.path().join("taken")).unwrap();
    for name in ["missing/a", "taken"] {
        let error = session.save(sequence, folder.path().join(name)).unwrap_err();
        assert!(matches!(error, Error::File { .. }) && error.to_string().contains(name), "{error}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

/// These files are what users have stored. They are never made again: a new version adds its own.
#[test]
fn files_of_each_version_restore_and_go_on_as_transformers_does() {
    let dense = ["gemma3", "qwen35", "rwkv6qwen2"];
    check_stored_files(1, &[[Kv4, Kv4], [Tbq4_0, F16]], &dense);
    check_stored_files(2, &[[Kv4, Kv4]], &[&dense[..], &["granitemoe"]].concat());
}

fn check_stored_files(version: u32, llama_types: &[[CacheType; 2]], families: &[&'static str]) {
    let file = |name: &str| fixture("../saved-state").join(format!("v{version}-{name}.kvs"));
    let (tokens, logits) = expected();
    let mut cases = Vec::new();
    for &types in llama_types {
        let wanted = Vec::from_iter(logits.chunks(320).flat_map(|row| &row[..32]).copied());
        let llama = Family { name: "llama", tokens: tokens.clone(), logits: wanted };
        cases.push((format!("llama-{}-{}", types[0], types[1]), llama, tiny_model(), types));
    }
    for family in families.iter().copied().map(Family::new) {
        let model = family.model();
        cases.push((family.name.to_owned(), family, model, [Kv4; 2]));
    }
    for (name, family, model, [keys, values]) in cases {
        let (mut session, sequence) = start(&model, cpu(), &options(keys, values));
        for position in [150, 128] {
            assert_eq!(session.restore(sequence, file(&name)).unwrap().tokens, 150);
            let reused = session.reuse_prefix(sequence, &family.tokens[..=position]).unwrap();
            assert_eq!(reused, position, "{name}");
            let found = all_logits(&mut session, sequence, &family.tokens[position..300], 512);
            family.check(&found, position, 300 - position, 0.12, &name);
        }
    }
}
