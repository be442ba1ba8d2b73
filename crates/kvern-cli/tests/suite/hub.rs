//! `-hf`, against a mock of the Hub.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::mock_hub::{COMMIT, MockHub, REPOSITORY, sha256};
use crate::support::*;

const RUN: &str = "run -dev cpu -p stone -n 6 --temp 0 --ignore-eos";
const PARTS: [&str; 2] =
    ["F16/the quern-F16-00001-of-00002.gguf", "F16/the quern-F16-00002-of-00002.gguf"];

/// A repository with the tiny model in both formats, and a user with an empty cache.
struct World {
    hub: MockHub,
    home: TempDir,
}

impl World {
    fn new() -> Self {
        let tiny = root().join("testdata/tiny-llama");
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(tiny.join("hf")).unwrap().flatten() {
            files.insert(entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        }
        for (name, part) in PARTS.into_iter().zip(1..) {
            let path = tiny.join(format!("tiny-llama-0000{part}-of-00002.gguf"));
            files.insert(name.to_owned(), fs::read(path).unwrap());
        }
        for unwanted in
            ["README.md", "quern-BF16.gguf", "consolidated.safetensors", "../up-Q2.gguf"]
        {
            files.insert(unwanted.to_owned(), unwanted.into());
        }
        Self { hub: MockHub::start(files), home: tempfile::tempdir().unwrap() }
    }

    fn run(&self, suffix: &str) -> Command {
        let mut command = kvern(&format!("{RUN} -hf {REPOSITORY}{suffix}"));
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.hub.endpoint);
        command.env("HF_HOME", self.home.path());
        command
    }

    fn take_downloads(&self) -> Vec<(String, usize)> {
        std::mem::take(&mut self.hub.state().downloads)
    }
}

#[test]
fn sharded_safetensors_are_downloaded_once_into_the_standard_layout() {
    let world = World::new();
    let text = world.run("").succeeds().out;
    assert_eq!(text, kvern(&format!("{RUN} {TINY}")).succeeds().out);

    let mut downloaded = Vec::from_iter(world.take_downloads().into_iter().map(|(name, _)| name));
    downloaded.sort();
    let local = fs::read_dir(root().join("testdata/tiny-llama/hf")).unwrap().flatten();
    let mut needed = Vec::from_iter(local.map(|entry| entry.file_name().into_string().unwrap()));
    needed.sort();
    assert_eq!(downloaded, needed);

    let cache = world.home.path().join("hub/models--mill--quern");
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    let shard = cache.join("snapshots").join(COMMIT).join("model-00001-of-00002.safetensors");
    let blob = format!("../../blobs/{}", sha256(&fs::read(&shard).unwrap()));
    assert!(cfg!(windows) || fs::read_link(shard).unwrap().as_os_str() == &*blob);

    assert_eq!(world.run("").succeeds().out, text);
    assert_eq!(world.take_downloads(), []);
}

#[test]
fn a_split_gguf_is_chosen_by_its_quant() {
    let (world, elsewhere) = (World::new(), tempfile::tempdir().unwrap());
    let text = world.run(":f16").env("HF_HUB_CACHE", elsewhere.path()).succeeds().out;
    assert_eq!(text, kvern(&format!("{RUN} {TINY_GGUF}")).succeeds().out);
    assert_eq!(world.take_downloads(), PARTS.map(|name| (name.to_owned(), 0)));
    assert!(elsewhere.path().join("models--mill--quern/refs/main").exists());

    // The file whose name leads out of the cache is not on offer.
    world.run(":Q2").fails_with(&["mill/quern has no Q2 file: choose one of BF16, F16"]);
}

#[test]
fn a_cached_model_needs_no_network() {
    let world = World::new();
    world.run(":F16").env("HF_HUB_OFFLINE", "1").fails_with(&["mill/quern:F16", "HF_HUB_OFFLINE"]);
    let text = world.run(":F16").succeeds().out;

    world.hub.state().is_down = true;
    let unreachable = world.run(":F16").succeeds();
    unreachable.assert_logged("using the cached mill/quern:F16");
    let offline = world.run(":F16").env("HF_HUB_OFFLINE", "1").succeeds();
    assert!(!offline.log.contains("hub:"), "{}", offline.log);
    assert_eq!([&unreachable.out, &offline.out], [&text; 2]);
    world.run(":BF16").fails_with(&["cannot be reached", "HF_ENDPOINT"]);
}

#[test]
fn an_interrupted_download_resumes_and_is_not_taken_for_a_model() {
    for ignores_ranges in [false, true] {
        let world = World::new();
        world.hub.state().ignores_ranges = ignores_ranges;
        world.hub.state().breaks_at = Some(50_000);
        world.run("").fails_with(&["model-00001", "after 50000 of", "again"]);
        world.run(" --offline").fails_with(&["is not in"]);

        world.hub.state().breaks_at = None;
        world.take_downloads();
        world.run("").succeeds();
        let first_bytes = world.take_downloads().into_iter().map(|(_, first)| first);
        assert_eq!(Vec::from_iter(first_bytes), [if ignores_ranges { 0 } else { 50_000 }, 0]);
    }
}

#[test]
fn a_damaged_download_is_not_kept() {
    let world = World::new();
    world.hub.state().corrupts_weights = true;
    world.run(":F16").fails_with(&["checksum"]);
    world.hub.state().corrupts_weights = false;
    world.run(":F16").succeeds();
}

#[test]
fn a_mirror_that_lists_only_main_serves_with_a_note_and_is_still_checked() {
    let world = World::new();
    world.hub.state().lists_only_main = true;
    world.hub.state().corrupts_weights = true;
    world.run("").fails_with(&["checksum"]);
    world.hub.state().corrupts_weights = false;
    let run = world.run("").succeeds();
    assert!(run.log.contains(&format!("does not list commit {COMMIT}")), "{}", run.log);
    assert_eq!(run.out, kvern(&format!("{RUN} {TINY}")).succeeds().out);
}

#[test]
fn refusals_say_what_to_try() {
    let world = World::new();
    world.run("s").fails_with(&["404", "mill/querns", "spelling"]);
    world.hub.state().files.remove(PARTS[1]);
    world.run(":F16").fails_with(&["lacks", PARTS[1]]);

    world.hub.state().token = Some("sesame");
    world.run("").fails_with(&["401", "HF_TOKEN"]);
    world.run("").env("HF_TOKEN", "sesame").succeeds();
    fs::write(world.home.path().join("token"), "sesame\n").unwrap();
    assert!(!world.run("").succeeds().log.contains("hub:"));
}

#[test]
fn a_gated_repository_needs_a_token_only_to_download() {
    let world = World::new();
    world.hub.state().token = Some("sesame");
    world.hub.state().is_gated = true;
    world.run(":F16").fails_with(&["gated", "HF_TOKEN"]);
    let text = world.run(":F16").env("HF_TOKEN", "sesame").succeeds().out;

    world.hub.state().files.get_mut(PARTS[0]).unwrap().push(0);
    let outdated = world.run(":F16").succeeds();
    outdated.assert_logged("using the cached mill/quern:F16");
    assert_eq!(outdated.out, text);
}

#[test]
fn failures_that_may_pass_are_waited_out() {
    let world = World::new();
    world.hub.state().failures = vec![503; 5];
    world.run(":F16").fails_with(&["503", "try again later"]);
    world.hub.state().failures = vec![429, 0, 500];
    assert_eq!(world.run(":F16").succeeds().log.matches("trying again").count(), 3);
}

#[test]
fn a_file_a_token_and_a_folder_can_be_named_as_in_llama_cpp() {
    let (world, elsewhere) = (World::new(), tempfile::tempdir().unwrap());
    world.hub.state().token = Some("sesame");
    let run = |file| {
        let mut command = world.run(" -hft sesame -hff");
        command.arg(file).env("LLAMA_CACHE", elsewhere.path());
        command
    };
    run(PARTS[1]).succeeds();
    assert_eq!(world.take_downloads(), PARTS.map(|name| (name.to_owned(), 0)));
    assert!(elsewhere.path().join("models--mill--quern/refs/main").exists());
    run("absent.gguf").fails_with(&["has no model absent.gguf", "quern-BF16.gguf"]);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let world = World::new();
    let rename = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        let places =
            Vec::from_iter((0..bytes.len()).filter(|&it| bytes[it..].starts_with(b"llama")));
        places.into_iter().for_each(|place| bytes[place] = b'd');
        bytes
    };
    let mut state = world.hub.state();
    let config = rename(&state.files["config.json"]);
    let mut gguf = rename(&fs::read(root().join("testdata/families/mixtral/model.gguf")).unwrap());
    gguf.resize(20 << 20, 0);
    state.files.extend([("config.json".into(), config), ("big-Q3_K.gguf".into(), gguf)]);
    drop(state);
    for quant in ["", ":Q3_K"] {
        world.run(quant).fails_with(&["dlama", "weights were not downloaded"]);
    }
    let blobs = fs::read_dir(world.home.path().join("hub/models--mill--quern/blobs")).unwrap();
    assert!(blobs.flatten().all(|blob| blob.metadata().unwrap().len() < 100_000));
}
