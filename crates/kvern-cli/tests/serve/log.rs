//! The log's line for each request.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::{CHAT, Server, command, hello, roomy, with};

#[track_caller]
fn assert_next_line(server: &mut Server, parts: &[&str]) {
    let line = server.log_line();
    assert!(parts.iter().all(|part| line.contains(part)), "not {parts:?}: {line}");
    assert!(!line.contains("secret") && line.is_ascii(), "{line}");
}

#[test]
fn each_request_gets_one_line_without_its_text() {
    let model = roomy(Some("{{ raise_exception(messages[0].content) }}"));
    let mut server = Server::start(&mut command(model.path(), "-c 4096"));
    for polled in ["/health", "/metrics", "/slots"] {
        assert_eq!(server.send(&format!("GET {polled}"), &[], "").status, 200);
    }
    let body = json!({ "prompt": [9, 9, 9], "n_predict": 4, "ignore_eos": true, "stop": "secret" });
    server.send("POST /completion?key=secret", &["X-Api-Key: secret"], &body.to_string()).json();
    let counts = "prompt=3 cached=0 generated=4 end=limit";
    assert_next_line(
        &mut server,
        &["INFO POST /completion 200 total_ms=", "first_token_ms=", counts],
    );
    server.stream("/v1/completions", &with(&body, json!({ "n": 2 })));
    assert_next_line(
        &mut server,
        &["POST /v1/completions 200", "prompt=6", "generated=8 end=limit"],
    );

    // Each of these errors quotes the request to the client.
    server.post("/completion", &json!({ "temperature": "secret" })).refuses(400, "secret");
    assert_next_line(&mut server, &["WARN POST /completion 400", "field=temperature"]);
    server.post("/completion", &json!({ "logit_bias": { "secret": [] } })).refuses(400, "secret");
    assert_next_line(&mut server, &["error=invalid_request_error field=logit_bias"]);
    let messages = json!({ "messages": [{ "role": "user", "content": "secret" }] });
    server.post(CHAT, &with(&hello(), messages)).refuses(400, "secret");
    assert_next_line(&mut server, &["POST /v1/chat/completions 400"]);

    server.post("/completion", &json!({ "prompt": vec![9; 5000] })).refuses(400, "5000 tokens");
    assert_next_line(&mut server, &["error=exceed_context_size_error", "5000 tokens"]);
    server.send("GET /\u{9b}\u{202e}", &[], "").refuses(404, "no route");
    assert_next_line(&mut server, &[r"GET /\u{9b}\u{202e} 404"]);
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.write_all(b"\0secret\r\n\r\n").unwrap();
    assert_next_line(&mut server, &["not valid HTTP"]);
}

#[test]
fn a_client_that_leaves_is_logged() {
    let model = roomy(None);
    let mut server = Server::start(&mut command(model.path(), ""));
    for (is_stream, status) in [(true, "/completion 200"), (false, "/completion -")] {
        let client = server.occupy(json!({ "stream": is_stream }));
        server.await_load(1, 0);
        if is_stream {
            client.peek(&mut [0]).unwrap();
        }
        drop(client);
        assert_next_line(&mut server, &[status, "generated=", "end=cancelled"]);
        server.await_load(0, 0);
    }
}

#[test]
fn a_log_that_no_one_reads_holds_up_no_one() {
    let mut server = Server::tiny("");
    // More lines than the pipe and the server's queue hold together.
    for _ in 0..5000 {
        assert_eq!(server.send(&format!("GET /{}", "a".repeat(100)), &[], "").status, 404);
    }
    let body = json!({ "prompt": "a", "n_predict": 4, "ignore_eos": true });
    assert_eq!(server.ask("/completion", &body)["tokens_predicted"], 4);
    assert!((0..4096).any(|_| server.log_line().contains("lines of the log were dropped")));
}
