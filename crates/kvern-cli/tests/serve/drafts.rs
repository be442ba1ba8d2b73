//! The flags for drafts, and what the server reports of them.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Server, command, tiny};

fn family(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/families").join(file)
}

fn request() -> Value {
    json!({ "prompt": [5, 6, 7, 8], "n_predict": 40, "seed": 1, "ignore_eos": true, "return_tokens": true })
}

#[test]
fn drafts_are_counted_as_llama_server_counts_them() {
    let model = family("qwen35/mtp/model.gguf");
    let server =
        Server::start(&mut command(&model, "--spec-type draft-mtp --spec-synth-rates 1,1,0"));
    let timings = server.ask("/completion", &request())["timings"].take();
    server.await_load(0, 0);
    let count = |name: &str| server.metric(&format!("llamacpp:spec_decode_num_{name}"));
    assert_eq!(timings["draft_n"], count("draft_tokens_total"));
    assert_eq!(timings["draft_n_accepted"], count("accepted_tokens_total"));
    // The prompt gives a token, and each later step one more than it accepts.
    assert_eq!(1.0 + count("drafts_total") + count("accepted_tokens_total"), 40.0);
    let at = |position| count(&format!("accepted_tokens_per_pos_total{{position=\"{position}\"}}"));
    assert_eq!(at(0), count("drafts_total"));
    assert_eq!(at(0) + at(1) + at(2), count("accepted_tokens_total"));
}

#[test]
fn each_drafter_leaves_a_seeded_text_as_it_is() {
    let with_block = family("qwen35moe/mtp/mtp-model.gguf");
    for (model, drafter) in [(tiny(), tiny()), (family("qwen35moe/model.gguf"), with_block)] {
        let plain = Server::start(&mut command(&model, "--spec-type none"));
        let expected = plain.ask("/completion", &request());
        assert!(expected["timings"].get("draft_n").is_none());
        let server = Server::start(command(&model, "-md").arg(drafter));
        let found = server.ask("/completion", &request());
        assert_eq!(found["tokens"], expected["tokens"]);
        assert!(found["timings"]["draft_n"].as_u64() > Some(0), "{}", found["timings"]);
    }
}

#[test]
fn a_drafter_that_cannot_be_had_is_refused_by_name() {
    let refusal = |flags: &str, other: Option<PathBuf>| {
        let output = command(&tiny(), flags).args(other).output().unwrap();
        assert!(!output.status.success(), "{flags}");
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(refusal("--spec-type draft-mtp", None).contains("needs an MTP block"));
    assert!(refusal("--spec-type draft-simple", None).contains("-md or -hfd"));
    assert!(refusal("-md", Some(family("gemma3/model.gguf"))).contains("another vocabulary"));
    assert!(refusal("--spec-type draft-eagle3", None).contains("draft-eagle3"));
}
