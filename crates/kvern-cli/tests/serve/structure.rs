//! JSON schemas and tool calls. The model's weights are random, so what has a shape owes it to the
//! grammar.

use serde_json::{Value, json};

use crate::support::{CHAT, Server, command, hello, joined, roomy, with};

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "unit": { "$ref": "#/$defs/unit" },
            "days": { "type": "integer", "minimum": 1, "maximum": 9 },
            "flags": { "type": "array", "items": { "type": "boolean" }, "minItems": 2, "maxItems": 2 },
        },
        "required": ["unit", "days", "flags"],
        "$defs": { "unit": { "const": "°C" } },
    })
}

#[track_caller]
fn assert_fits(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap_or_else(|_| panic!("{text:?}"));
    assert!(value.as_object().unwrap().keys().eq(["unit", "days", "flags"]), "{value}");
    assert!(value["unit"] == "°C" && value["flags"][1].is_boolean(), "{value}");
    assert!(matches!(value["days"].as_u64(), Some(1..=9)), "{value}");
}

#[test]
fn a_schema_is_enforced_on_each_route() {
    let server = Server::tiny("");
    let format =
        json!({ "type": "json_schema", "json_schema": { "name": "w", "schema": schema() } });
    for seed in 0..4 {
        let body = with(&hello(), json!({ "max_tokens": 600, "temperature": 2, "seed": seed }));
        let answer = server.ask(CHAT, &with(&body, json!({ "response_format": format })));
        assert_eq!(answer["choices"][0]["finish_reason"], "stop");
        assert_fits(answer["choices"][0]["message"]["content"].as_str().unwrap());
        let plain = with(&body, json!({ "prompt": "a", "json_schema": schema() }));
        assert_fits(&joined(&server.stream("/completion", &plain), "/content"));
    }
    let any = json!({ "response_format": { "type": "json_object" }, "logit_bias": [["}", 1000]] });
    let answer = server.ask(CHAT, &with(&hello(), any));
    let text = answer["choices"][0]["message"]["content"].as_str().unwrap();
    assert_eq!(serde_json::from_str::<Value>(text).unwrap(), json!({}));
}

/// Each template names its style as a real one's instructions would.
#[test]
fn a_call_that_is_required_is_made_in_each_style() {
    let tool = |name, parameters| json!({ "type": "function", "function": { "name": name, "parameters": parameters } });
    let mut parameters = schema();
    parameters["properties"]["unit"] = json!({ "type": "string", "enum": ["°C"] });
    let tools = json!([tool("rest", json!(null)), tool("weather", parameters)]);
    for style in ["<tool_call> arguments", "<tool_call> <parameter=", r#"ipython "parameters""#] {
        let model = roomy(Some(&format!(
            "{{# {style} #}}{{{{ (tools or []) | length }}}}{{% for m in messages %}}\
             {{% for c in m.tool_calls or [] %}} {{{{ c.function.arguments.days }}}}{{% endfor %}}\
             {{{{ m.tool_call_id }}}}{{% endfor %}}"
        )));
        let server = Server::start(&mut command(model.path(), ""));
        let named = json!({ "type": "function", "function": { "name": "weather" } });
        let body =
            with(&hello(), json!({ "tools": tools, "tool_choice": named, "max_tokens": 400 }));
        let choice = server.ask(CHAT, &body)["choices"][0].take();
        let (message, call) = (&choice["message"], &choice["message"]["tool_calls"][0]);
        assert!(
            choice["finish_reason"] == "tool_calls" && message["content"].is_null(),
            "{choice}"
        );
        assert_eq!(call["function"]["name"], "weather");
        let arguments = call["function"]["arguments"].as_str().unwrap();
        assert_fits(arguments);

        let chunks = server.stream(CHAT, &body);
        assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"), arguments);
        assert_eq!(joined(&chunks, "/choices/0/delta/content"), "");
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "tool_calls");

        let one =
            json!({ "tools": [tools[0]], "tool_choice": "required", "parallel_tool_calls": false });
        let answer = server.ask(CHAT, &with(&body, one));
        let function = &answer["choices"][0]["message"]["tool_calls"][0]["function"];
        assert_eq!(*function, json!({ "name": "rest", "arguments": "{}" }), "{answer}");

        let result = json!({ "role": "tool", "tool_call_id": "!", "content": "20" });
        let days = &serde_json::from_str::<Value>(arguments).unwrap()["days"];
        for choice in ["auto", "none"] {
            let next = with(&body, json!({ "messages": [message, result], "tool_choice": choice }));
            assert_eq!(server.ask("/apply-template", &next)["prompt"], format!("2 {days}!"));
        }
    }
}

#[test]
fn a_text_argument_of_the_xml_style_is_free() {
    let model = roomy(Some("{# <tool_call> <parameter= #}{{ messages[0].content }}"));
    let server = Server::start(&mut command(model.path(), ""));
    let parameters =
        json!({ "properties": { "text": { "type": "string" } }, "required": ["text"] });
    let tools =
        json!([{ "type": "function", "function": { "name": "f", "parameters": parameters } }]);
    let more = json!({ "tools": tools, "tool_choice": "required", "logit_bias": [["\"", 1000]] });
    let choice =
        server.ask(CHAT, &with(&with(&hello(), more), json!({ "max_tokens": 60 })))["choices"][0]
            .take();
    // A call that is cut short is given as text.
    let text = choice["message"]["content"].as_str().unwrap();
    assert!(text.starts_with("<tool_call>\n<function=f>\n<parameter=text>\n\"\"\""), "{text}");
    assert_eq!(choice["finish_reason"], "length");
}

#[test]
fn a_strict_function_is_enforced_once_the_model_starts_a_call() {
    let model = roomy(Some(r#"{# ipython "parameters" #}{{ messages[0].content }}"#));
    let server = Server::start(&mut command(model.path(), ""));
    let function = json!({ "name": "weather", "parameters": schema(), "strict": true });
    let body = with(&hello(), json!({ "tools": [{ "type": "function", "function": function }] }));
    let message = |first: &str, max_tokens: usize| {
        let more = json!({ "logit_bias": [[first, 1000]], "max_tokens": max_tokens });
        server.ask(CHAT, &with(&body, more))["choices"][0]["message"].take()
    };
    assert_eq!(message("x", 3), json!({ "role": "assistant", "content": "xxx" }));
    assert_fits(message("{", 400)["tool_calls"][0]["function"]["arguments"].as_str().unwrap());
}
