//! Keys, origins and the page.

use crate::support::{Server, command, tiny};

const TEXT: &str = r#"{"content": "a"}"#;

#[test]
fn a_key_closes_all_but_health_and_the_page() {
    let server = Server::start(command(&tiny(), "").env("LLAMA_API_KEY", "one,two"));
    for line in ["GET /", "GET /health"] {
        assert_eq!(server.send(line, &[], "").status, 200);
    }
    for path in ["props", "slots", "metrics", "v1/models", "nothing", "health/../props"] {
        server.send(&format!("GET /{path}"), &[], "").refuses(401, "API Key");
    }
    for (header, status) in [
        ("Authorization: Bearer one", 200),
        ("x-api-key: two", 200),
        ("Authorization: Bearer on", 401),
        ("Authorization: Bearer ", 401),
        ("Authorization: Basic one", 401),
    ] {
        assert_eq!(server.send("POST /tokenize", &[header], TEXT).status, status, "{header}");
    }
}

#[test]
fn other_sites_get_no_access() {
    let server = Server::tiny("--allow-host llm.example");
    let own = format!("Origin: http://{}", server.address);
    for headers in [
        &[&*own][..],
        &["Host: localhost:1"],
        &["Host: [::1]:1"],
        &["Host: llm.example", "Origin: https://llm.example"],
        &["Host: upstream", "Origin: http://localhost", "Sec-Fetch-Site: same-origin"],
    ] {
        assert_eq!(server.send("POST /tokenize", headers, TEXT).status, 200, "{headers:?}");
    }
    for (headers, words) in [
        (&["Origin: http://other.example", "Content-Type: text/plain"][..], "--cors-origins"),
        (&["Origin: null"], "--cors-origins"),
        (&["Origin: http://127.0.0.1:1", "Sec-Fetch-Site: same-site"], "--cors-origins"),
        (&["Host: other.example", "Origin: http://other.example"], "--allow-host"),
    ] {
        for line in ["POST /tokenize", "OPTIONS /tokenize"] {
            let reply = server.send(line, headers, TEXT);
            reply.refuses(403, words);
            assert!(!reply.head.contains("access-control"));
        }
    }
}

#[test]
fn an_invited_origin_gets_cors_headers() {
    let server = Server::tiny("--cors-origins https://app.example --api-key k");
    let (origin, allowed) = ("Origin: https://app.example", "allow-origin: https://app.example");
    let asked = [origin, "Access-Control-Request-Headers: authorization"];
    let preflight = server.send("OPTIONS /tokenize", &asked, "");
    assert!(preflight.status == 204 && preflight.head.contains(allowed));
    assert!(preflight.head.contains("allow-headers: authorization"));
    assert_eq!(server.send("POST /tokenize", &[origin], TEXT).status, 401);
    let reply = server.send("POST /tokenize", &[origin, "x-api-key: k"], TEXT);
    assert!(reply.status == 200 && reply.head.contains(allowed));
    let other = ["Origin: https://app.example.org", "x-api-key: k"];
    assert_eq!(server.send("POST /tokenize", &other, TEXT).status, 403);
}

#[test]
fn the_page_may_run_only_its_own_script() {
    let page = Server::tiny("").send("GET /", &[], "");
    assert!(page.head.contains("text/html") && page.head.contains("default-src 'none'"));
    let nonce = &page.head.split_once("script-src 'nonce-").unwrap().1[..32];
    assert!(page.body.contains(&format!("<script nonce=\"{nonce}\"")));
    assert!(!page.body.contains("/*SCRIPT*/") && !page.body.contains("/*STYLE*/"));
    Server::tiny("--no-webui").send("GET /", &[], "").refuses(404, "--no-webui");
}

#[test]
fn localhost_invites_every_page_of_this_machine_and_no_other() {
    let server = Server::tiny("--cors-origins localhost");
    for (origin, is_invited) in [
        ("http://localhost:3000", true),
        ("https://127.0.0.1", true),
        ("http://[::1]:1", true),
        ("http://localhost.example.org", false),
        ("null", false),
    ] {
        let headers = [&*format!("Origin: {origin}"), "Access-Control-Request-Method: POST"];
        let preflight = server.send("OPTIONS /tokenize", &headers, "");
        assert_eq!(
            (preflight.status, preflight.head.contains("access-control")),
            (200, is_invited)
        );
        assert_eq!(server.send("POST /tokenize", &headers[..1], TEXT).status == 200, is_invited);
    }
}
