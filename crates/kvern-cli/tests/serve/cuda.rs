//! A card that fails under a server. Only `kvern-cuda`'s emulator can be one, so these run under
//! it, with `--ignored`.

use std::process::Command;

use serde_json::json;

use crate::support::{Server, command, tiny};

fn failing_at(launch: &str, flags: &str) -> Command {
    assert!(std::env::var_os("KVERN_EMULATOR").is_some(), "run this under emulator/run");
    let mut command = command(&tiny(), &format!("--device CUDA0 {flags}"));
    command.env("KVERN_EMULATOR_CARDS", "86").env("KVERN_EMULATOR_FAILING_LAUNCH", launch);
    command
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn health_gives_the_cause_once_the_card_has_failed() {
    let server = Server::start(&mut failing_at("200", "--no-warmup"));
    assert_eq!(server.get("/health"), json!({ "status": "ok" }));
    let body = json!({ "prompt": "a", "n_predict": 300, "ignore_eos": true });
    for _ in 0..2 {
        server.post("/completion", &body).refuses(500, "unspecified launch failure");
        server.send("GET /health", &[], "").refuses(503, "unspecified launch failure");
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_card_that_fails_in_the_warm_up_ends_the_server() {
    let output = failing_at("25", "").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && !log.contains("listening on"), "{log}");
    let last = log.lines().last().unwrap();
    assert!(last.contains("unspecified launch failure") && last.contains("--device cpu"), "{log}");
}
