//! Schemas that would overflow the stack, fill the memory or compile for minutes.

use serde_json::{Map, Value, json};

use crate::support::{CHAT, Server, command, hello, roomy, with};

/// A schema whose definitions each refer to the next through `link`.
fn chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let next = |index: usize| json!({ "$ref": format!("#/$defs/{index}") });
    let mut definitions: Map<_, _> =
        (0..length).map(|index| (index.to_string(), link(next(index + 1)))).collect();
    definitions.insert(length.to_string(), json!({ "type": "object" }));
    json!({ "type": "object", "properties": { "a": next(0) }, "$defs": definitions })
}

fn object(count: usize, property: &Value) -> Value {
    let properties: Value =
        (0..count).map(|index| (format!("p{index}"), property.clone())).collect();
    json!({ "type": "object", "properties": properties })
}

fn nested(depth: usize, wrap: impl Fn(Value) -> Value) -> Value {
    (0..depth).fold(json!({ "type": "object" }), |inner, _| wrap(inner))
}

#[test]
fn a_costly_schema_is_refused_by_its_limit_wherever_it_is() {
    let deep = "limit of 128 levels";
    let large = "limit of 25000 subschemas";
    let wide = "limit of 1000 properties";
    let text = json!({ "type": "string" });
    let two_ways = json!([{ "required": ["x"] }, { "required": ["y"] }]);
    let pattern = |pattern: String| object(1, &json!({ "type": "string", "pattern": pattern }));
    let cases = [
        (chain(2500, |next| object(1, &next)), deep),
        (chain(2500, |next| next), deep),
        (chain(2500, |next| json!({ "anyOf": [next, { "type": "null" }] })), deep),
        (chain(2500, |next| json!({ "allOf": [next] })), deep),
        (chain(2500, |next| json!({ "items": next })), deep),
        // Each of these doubles at every level.
        (chain(40, |next| object(2, &with(&next, json!({ "type": "object" })))), large),
        (nested(40, |inner| with(&object(1, &inner), json!({ "anyOf": two_ways }))), large),
        (nested(40, |inner| json!({ "additionalProperties": inner, "required": ["x"] })), large),
        (nested(40, |inner| json!({ "type": ["object", "object"], "items": inner })), "twice"),
        (
            json!({ "allOf": [object(500, &text), { "additionalProperties": object(500, &text) }] }),
            large,
        ),
        (
            json!({ "allOf": [{ "prefixItems": vec![true; 500] }, { "items": object(500, &text) }] }),
            large,
        ),
        (pattern(format!("(?i){}", r"[\s\S]".repeat(300))), large),
        (object(900, &json!({ "type": "array", "maxItems": u64::MAX })), large),
        (object(4000, &text), wide),
        (json!({ "allOf": [object(600, &text), object(600, &text)] }), wide),
        (with(&object(500, &text), json!({ "minProperties": 1 })), large),
        (pattern("(a|".repeat(1000) + &")".repeat(1000)), "limit of 2048 bytes"),
    ];
    for style in ["<tool_call> arguments", "<tool_call> <parameter="] {
        let model = roomy(Some(&format!("{{# {style} #}}a")));
        let server = Server::start(&mut command(model.path(), ""));
        for (schema, words) in &cases {
            let plain = json!({ "prompt": "a", "n_predict": 1, "json_schema": schema });
            assert_eq!(
                server.post("/completion", &plain).refuses(400, words)["param"],
                "json_schema"
            );

            let tool =
                json!({ "type": "function", "function": { "name": "f", "parameters": schema } });
            let chat = with(&hello(), json!({ "tools": [tool], "tool_choice": "required" }));
            assert_eq!(server.post(CHAT, &chat).refuses(400, words)["param"], "tools");
        }
        let nested = pattern("(".repeat(300) + &")".repeat(300));
        let body = json!({ "prompt": "a", "json_schema": nested });
        server.post("/completion", &body).refuses(400, "nested parentheses/brackets (250)");
        let body = json!({ "prompt": "a", "json_schema": object(600, &text) });
        server.post("/completion", &body).refuses(400, "about 500 optional properties");
    }
}

#[test]
fn a_large_ordinary_schema_is_enforced() {
    let server = Server::tiny("");
    let optional = json!({ "anyOf": [{ "type": "string" }, { "type": "null" }], "title": "A" });
    let words = Vec::from_iter((0..5000).map(|index| format!("w{index}")));
    for schema in [
        chain(60, |next| object(1, &next)),
        // A definition is paid for once, however often it is used.
        chain(30, |next| object(4, &next)),
        object(2, &json!({ "$ref": "#" })),
        object(300, &optional),
        object(1, &json!({ "type": "string", "enum": words })),
        json!({ "allOf": [object(20, &optional), object(30, &optional), object(40, &optional)] }),
    ] {
        let body = json!({ "prompt": "a", "n_predict": 1, "json_schema": schema });
        let answer = server.ask("/completion", &body);
        assert!(answer["content"].as_str().unwrap().starts_with('{'), "{answer}");
    }
}
