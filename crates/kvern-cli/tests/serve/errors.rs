//! Bad requests and bad flags.

use serde_json::json;

use crate::support::{CHAT, Server, command, hello, tiny, with};

#[test]
fn a_bad_field_is_refused_by_name() {
    let server = Server::tiny("");
    let base = with(&hello(), json!({ "prompt": "a", "stream": true }));
    for (name, value) in [
        ("prompt", json!(5)),
        ("prompt", json!(null)),
        ("prompt", json!([])),
        ("prompt", json!([1, 320])),
        ("prompt", json!([-1])),
        ("n_predict", json!("4")),
        ("n_predict", json!(1.5)),
        ("n_predict", json!(-7)),
        ("temperature", json!(1e300)),
        ("top_p", json!(2)),
        ("repeat_penalty", json!(0)),
        ("stream", json!("yes")),
        ("stop", json!([1])),
        ("n_probs", json!(1e9)),
        ("n", json!(0)),
        ("id_slot", json!(4)),
        ("logit_bias", json!({ "320": 1 })),
        ("logit_bias", json!([[1]])),
        ("samplers", json!(["temperature", "top_k"])),
        ("mirostat", json!(2)),
        ("grammar", json!("root ::= missing")),
        ("adaptive_target", json!(0.5)),
        ("xtc_probability", json!(2)),
        ("json_schema", json!({ "type": "nothing" })),
        ("json_schema", json!({ "$ref": "#/nowhere" })),
        ("json_schema", json!({ "$ref": "#" })),
        ("json_schema", json!({ "const": "a".repeat(300_000) })),
    ] {
        let reply = server.post("/completion", &with(&base, json!({ name: value })));
        assert!(reply.refuses(400, name)["param"].as_str().unwrap().starts_with(name));
    }

    let message = |role, content| json!({ "role": role, "content": content });
    let tool = json!({ "type": "function", "function": { "name": "f" } });
    let sound = message("user", json!([{ "type": "input_audio" }]));
    for (more, words) in [
        (json!({ "messages": [] }), "`messages`"),
        (json!({ "messages": ["a"] }), "`messages[0]` must be an object"),
        (json!({ "messages": [message("king", json!("a"))] }), "`messages[0].role`"),
        (json!({ "messages": [message("user", json!(1))] }), "`messages[0].content`"),
        (json!({ "messages": [sound] }), "`messages[0].content[0].type`"),
        (json!({ "tools": [{ "type": "custom" }] }), "/v1/responses takes custom tools"),
        (json!({ "continue_final_message": true }), "`messages` cannot be answered"),
        (json!({ "grammar": "root ::= a", "json_schema": {} }), "conflicts with `json_schema`"),
        (json!({ "tool_choice": "required" }), "`tool_choice`"),
        (json!({ "tool_choice": tool }), "`tool_choice.function.name`"),
        (json!({ "response_format": { "type": "yaml" } }), "`response_format.type`"),
        (json!({ "top_logprobs": 1 }), "`top_logprobs`"),
    ] {
        server.post(CHAT, &with(&base, more)).refuses(400, words);
    }

    let neutral = json!({ "mirostat": 0, "typical_p": 1.0, "grammar": "", "lora": [], "new": 1 });
    assert_eq!(server.post("/completion", &with(&base, neutral)).status, 200);
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    let server = Server::tiny("-c 128");
    for body in ["", "{\"prompt\": ", &"[".repeat(100_000), r#"{"prompt": "\ud800"}"#] {
        server.send("POST /completion", &[], body).refuses(400, "not valid JSON");
    }
    server.send("POST /tokenize", &[], "[]").refuses(400, "the body must be an object");
    server.send("POST /completion", &[], &" ".repeat(17 << 20)).refuses(413, "16 MiB");
    server.send("GET /nothing", &[], "").refuses(404, "/nothing");
    server.send("GET /completion", &[], "").refuses(405, "GET");
    let long = json!({ "prompt": vec![9; 129], "stream": true });
    let error = server.post("/completion", &long).refuses(400, "129 tokens");
    assert!(error["type"] == "exceed_context_size_error" && error["n_ctx"] == 128);
    assert_eq!(server.get("/health"), json!({ "status": "ok" }));
}

#[test]
fn a_bad_flag_stops_the_start() {
    let server = Server::tiny("");
    let taken = format!("--port {}", server.address.rsplit(':').next().unwrap());
    for (flags, words) in [
        (&*taken, "cannot listen on 127.0.0.1"),
        ("--slot-save-path missing", "missing is not a folder"),
        ("--api-key=", "is empty"),
        ("-np 0", "slots, not 0"),
        ("--top-p 3", "top-p"),
        ("--chat-template-kwargs 1", "--chat-template-kwargs"),
    ] {
        let output = command(&tiny(), flags).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(matches!(output.status.code(), Some(1 | 2)) && log.contains(words), "{log}");
    }
}
