//! What a request may cost in memory. Each peak is the growth of the server's resident size.

use std::thread;

use serde_json::{Value, json};

use crate::support::{CHAT, Reply, Server, command, hello, roomy, with};

const MIB: usize = 1 << 20;

/// As many copies of `item` as fill `mebibytes`, with commas between them.
fn copies(item: &str, mebibytes: usize) -> String {
    format!("{item},").repeat(mebibytes * MIB / (item.len() + 1)) + item
}

#[track_caller]
fn assert_peak(server: &Server, idle: usize, most: usize) {
    let growth = server.peak_mebibytes() - idle;
    assert!(growth <= most, "the server grew by {growth} MiB, and not by {most} at most");
}

#[test]
fn unknown_fields_take_only_their_bytes_and_all_bodies_share_a_limit() {
    let server = Server::tiny("");
    let idle = server.peak_mebibytes();
    let filler = copies(r#"{"a":1}"#, 15);
    let body = format!(
        r#"{{"max_tokens":1,"messages":[{{"role":"user","content":"a","x":[{filler}]}}]}}"#
    );
    server.send(&format!("POST {CHAT}"), &[], &body).json();
    assert_peak(&server, idle, 25);

    let body = format!(r#"{{"prompt":"a","n_predict":1,"x":"{}"}}"#, "a".repeat(15 * MIB));
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| server.send("POST /completion", &[], &body).json());
        }
    });
    assert_peak(&server, idle, 120);
}

#[test]
fn a_huge_known_field_is_refused_by_its_limit() {
    let model = roomy(Some("{# <tool_call> arguments #}{{ messages[0].content }}"));
    let server = Server::start(&mut command(model.path(), "-c 1024"));
    let idle = server.peak_mebibytes();
    let list = |item| format!("[{}]", copies(item, 4));
    let tree = format!(r#"{{"a":{}}}"#, list("[0]"));
    let tools = format!(r#"[{{"type":"function","function":{{"name":"f","parameters":{tree}}}}}]"#);
    let call = json!({ "function": { "name": "f", "arguments": tree } });
    let caller = json!([{ "role": "assistant", "tool_calls": [call] }]).to_string();
    let values = "limit of 100000 JSON values";
    for (route, name, json, words) in [
        ("/completion", "prompt", list("9"), "at least 2049 tokens"),
        ("/completion", "prompt", list("[9]"), "one request may have 260"),
        ("/completion", "logit_bias", list("[9,1]"), "more entries than the vocabulary"),
        ("/completion", "stop", list(r#""a""#), "up to 256 strings"),
        ("/completion", "samplers", list(r#""top_k""#), "in the order"),
        ("/completion", "response_fields", list(r#""a""#), "up to 100 names"),
        ("/completion", "lora", list("0"), "not supported"),
        ("/completion", "json_schema", tree.clone(), values),
        (CHAT, "stream_options", format!("{{{}}}", copies(r#""a":1"#, 4)), "limit of 1024 fields"),
        (CHAT, "messages", list(r#"{"role":"user","content":""}"#), values),
        (CHAT, "messages", caller, values),
        (CHAT, "tools", tools, values),
        (CHAT, "chat_template_kwargs", tree, values),
    ] {
        // The last of two members with one name counts.
        let start = r#""prompt":"a","max_tokens":1,"messages":[{"role":"user","content":"a"}]"#;
        let body = format!(r#"{{{start},"{name}":{json}}}"#);
        server.send(&format!("POST {route}"), &[], &body).refuses(400, words);
    }
    assert_peak(&server, idle, 40);
}

#[test]
fn an_agents_long_history_and_many_tools_are_within_the_limits() {
    let template =
        "{# <tool_call> arguments tool_calls #}{{ messages | length }} {{ tools | length }}";
    let model = roomy(Some(template));
    let server = Server::start(&mut command(model.path(), ""));
    let property =
        json!({ "type": "string", "description": "What it is for.", "enum": ["a", "b"] });
    let properties: Value = (0..10).map(|index| (format!("p{index}"), property.clone())).collect();
    let tool = |index| {
        let parameters = json!({ "type": "object", "properties": properties });
        json!({ "type": "function", "function": { "name": format!("f{index}"), "parameters": parameters } })
    };
    let function = json!({ "name": "f0", "arguments": r#"{"p0": "a", "p1": "b", "p2": "a"}"# });
    let turn = [
        json!({ "role": "assistant", "tool_calls": [{ "id": "1", "function": function }] }),
        json!({ "role": "tool", "tool_call_id": "1", "content": "a line\n".repeat(200) }),
    ];
    let messages = Vec::from_iter(turn.iter().cycle().take(6000));
    let tools = Vec::from_iter((0..128).map(tool));
    let body =
        with(&hello(), json!({ "messages": messages, "tools": tools, "tool_choice": "required" }));
    assert_eq!(server.ask("/apply-template", &body)["prompt"], "6000 128");
    assert_eq!(server.ask(CHAT, &body)["usage"]["completion_tokens"], 8);
}

#[test]
fn a_prompt_that_cannot_fit_is_not_tokenized_to_its_end() {
    let server = Server::tiny("-c 128");
    // Tokenizing the end would give another error.
    let word = "l".repeat(300_000);
    let text = "a b ".repeat(1000) + &word;
    let user = json!({ "role": "user", "content": "a" });
    for (route, body) in [
        ("/completion", json!({ "prompt": text })),
        ("/v1/completions", json!({ "prompt": [9, text] })),
        (CHAT, json!({ "messages": [{ "role": "user", "content": text }] })),
        (CHAT, json!({ "messages": [user, { "role": "assistant", "content": text }] })),
    ] {
        let error = server.post(route, &body).refuses(400, "at least 257 tokens");
        assert!(error["type"] == "exceed_context_size_error" && error["n_ctx"] == 128);
    }
    server
        .post("/tokenize", &json!({ "content": text }))
        .refuses(400, "limit of 262144 characters");
}

#[test]
fn tokenizing_and_detokenizing_take_a_small_multiple_of_the_text() {
    let server = Server::tiny("");
    let idle = server.peak_mebibytes();
    let text = "the quick ☃ ".repeat(MIB / 7);
    let tokens = server.post("/tokenize", &json!({ "content": text }));
    assert_eq!(server.send("POST /detokenize", &[], &tokens.body).json()["content"], text);
    assert_peak(&server, idle, 40);
}

#[test]
fn copies_of_a_long_prompt_are_counted() {
    let model = roomy(None);
    let server = Server::start(&mut command(model.path(), ""));
    let idle = server.peak_mebibytes();
    let body = json!({ "prompt": vec![9; 250_000], "n": 256 });
    server.post("/completion", &body).refuses(400, "limit of 64 MiB");
    assert_peak(&server, idle, 10);
}

#[test]
fn probabilities_take_little_more_than_their_text_and_have_a_limit() {
    let model = roomy(None);
    let server = Server::start(&mut command(model.path(), ""));
    let idle = server.peak_mebibytes();
    let body = with(
        &hello(),
        json!({ "prompt": "a", "max_tokens": 1000, "n_probs": 100, "ignore_eos": true }),
    );
    for route in ["/completion", "/v1/completions", CHAT] {
        let reply = server.post(route, &body);
        assert!(reply.status == 200 && reply.body.len() > 5 * MIB);
    }
    assert_peak(&server, idle, 40);

    let limit = "limit of 1000000 log probabilities";
    let many = with(&body, json!({ "n": 200, "max_tokens": 100 }));
    let steps = server.metric("llamacpp:n_decode_total");
    server.post("/completion", &many).refuses(400, limit);
    assert_eq!(server.metric("llamacpp:n_decode_total"), steps);
    // With a stop string the texts might end early, so they are refused only once they have not.
    server.post("/completion", &with(&many, json!({ "stop": "never said" }))).refuses(400, limit);
    assert_peak(&server, idle, 60);
}

#[test]
fn a_stream_that_is_left_unread_is_ended() {
    let model = roomy(None);
    let server = Server::start(&mut command(model.path(), "-np 32"));
    let idle = server.peak_mebibytes();
    let client =
        server.occupy(json!({ "stream": true, "n": 250, "n_predict": 200, "n_probs": 100 }));
    client.peek(&mut [0]).unwrap();
    server.await_load(0, 0);
    assert!(server.metric("kvern:requests_cancelled_total") > 0.0);
    assert_peak(&server, idle, 80);

    // The client gets the tokens that were kept, and then the error.
    let reply = Reply::read(client);
    let last = reply.body.trim_end().rsplit("\n\n").next().unwrap();
    assert!(last.contains("left unread are over the limit of 32 MiB"), "{last}");
}
