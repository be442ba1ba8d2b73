//! Prompts that outlast the pool, and the process.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Server, command, roomy};

fn body(seed: u32) -> Value {
    let prompt = Vec::from_iter((0..1500).map(|i| 10 + (i * i + seed) % 307));
    json!({ "prompt": prompt, "n_predict": 8, "temperature": 0, "ignore_eos": true })
}

fn start(model: &Path, folder: &Path) -> Server {
    Server::start(command(model, "--cache-dir").arg(folder))
}

#[test]
fn an_evicted_prompt_comes_back_from_ram() {
    let model = roomy(None);
    let server = Server::start(&mut command(model.path(), "-c 2048 -cram 64"));
    let [first, _, again] = [0, 1, 0].map(|seed| server.ask("/completion", &body(seed)));
    assert_eq!(again["timings"]["cache_n"], 1408);
    assert_eq!(again["content"], first["content"]);
    assert!(server.metric("kvern:prompt_tokens_loaded_total") > 0.0);
    assert!(server.metric("kvern:cache_ram_bytes") > 0.0);
}

#[cfg(unix)]
#[test]
fn a_prompt_outlives_a_server_that_is_told_to_stop() {
    let (model, folder) = (roomy(None), TempDir::new().unwrap());
    let mut server = start(model.path(), folder.path());
    let first = server.ask("/completion", &body(0));
    let kill = format!("kill -TERM {}", server.process.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert!(server.process.wait().unwrap().success());

    let again = start(model.path(), folder.path()).ask("/completion", &body(0));
    assert_eq!(again["timings"]["prompt_n"], 1500 - 1408);
    assert_eq!(again["content"], first["content"]);
}

#[test]
fn a_server_that_is_killed_as_it_writes_leaves_nothing_wrong() {
    let (model, folder) = (roomy(None), TempDir::new().unwrap());
    for seed in 0..8 {
        let server = start(model.path(), folder.path());
        let first = server.ask("/completion", &body(seed));
        std::thread::sleep(std::time::Duration::from_micros(150 * u64::from(seed)));
        drop(server);
        let again = start(model.path(), folder.path()).ask("/completion", &body(seed));
        assert_eq!(again["content"], first["content"]);
    }
}
