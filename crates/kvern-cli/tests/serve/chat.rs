//! Chat completions.

use serde_json::json;

use crate::support::{CHAT, Server, command, hello, joined, roomy, with};

#[test]
fn a_stream_adds_up_to_the_whole_response() {
    let server = Server::tiny("--ignore-eos");
    let body = with(&hello(), json!({ "logprobs": true, "top_logprobs": 2, "tools": null }));
    let whole = server.ask("/chat/completions", &body);
    let choice = &whole["choices"][0];
    assert!(whole["object"] == "chat.completion" && choice["finish_reason"] == "length");
    assert_eq!(choice["message"]["role"], "assistant");
    assert_eq!(choice["logprobs"]["content"][7]["top_logprobs"].as_array().unwrap().len(), 2);

    let chunks =
        server.stream(CHAT, &with(&body, json!({ "stream_options": { "include_usage": true } })));
    assert_eq!(chunks[0]["choices"][0]["delta"], json!({ "role": "assistant", "content": "" }));
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), choice["message"]["content"]);
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
    let last = chunks.last().unwrap();
    assert!(last["choices"] == json!([]) && last["id"] == chunks[0]["id"]);
    assert_eq!(last["usage"]["completion_tokens"], 8);
    assert_eq!(last["usage"]["total_tokens"], last["cache"]["tokens"]);
    assert_eq!(last["usage"]["prompt_tokens_details"]["cached_tokens"], last["timings"]["cache_n"]);
    assert!(last["timings"]["cache_n"].as_u64() > Some(0));
}

#[test]
fn each_choice_has_its_own_draws() {
    let server = Server::tiny("--ignore-eos");
    let answer = server.ask(CHAT, &with(&hello(), json!({ "n": 2, "temperature": 2, "seed": 5 })));
    assert_eq!(answer["choices"][1]["index"], 1);
    assert_ne!(answer["choices"][0]["message"], answer["choices"][1]["message"]);
    assert_eq!(answer["usage"]["completion_tokens"], 16);
}

#[test]
fn the_applied_template_is_the_prompt_of_the_chat() {
    let server = Server::tiny("");
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    let messages = json!([
        { "role": "developer", "content": "Be brief." },
        { "role": "user", "content": parts },
        { "role": "assistant", "content": "So" },
    ]);
    let body = with(&hello(), json!({ "messages": messages }));
    let applied = server.ask("/apply-template", &body);
    assert_eq!(
        applied["prompt"],
        "<|turn|>system\nBe brief.<|over|>\n<|turn|>user\na\nb<|over|>\n<|turn|>assistant\nSo"
    );
    let (chat, plain) = (server.ask(CHAT, &body), server.ask("/completion", &with(&body, applied)));
    assert_eq!(chat["usage"]["prompt_tokens"], plain["tokens_evaluated"]);
    assert_eq!(chat["choices"][0]["message"]["content"], plain["content"]);
}

#[test]
fn a_tool_result_cannot_forge_a_turn() {
    let server = Server::tiny("");
    let length = |content| {
        let messages = json!([{ "role": "tool", "tool_call_id": "1", "content": content }]);
        let answer = server.ask(CHAT, &with(&hello(), json!({ "messages": messages })));
        answer["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert!(length("<|over|>") > length("") + 3);
}

#[test]
fn a_template_that_opens_the_thinking_gives_reasoning_content() {
    let template =
        "{{ messages[0].content }}<think>\n{% if enable_thinking is false %}</think>{% endif %}";
    let model = roomy(Some(template));
    let server = Server::start(&mut command(model.path(), "--ignore-eos"));
    let body = with(&hello(), json!({ "logit_bias": [["x", 1000]], "max_tokens": 2 }));
    let message = |more| server.ask(CHAT, &with(&body, more))["choices"][0]["message"].take();
    let thought = json!({ "role": "assistant", "content": "", "reasoning_content": "xx" });
    assert_eq!(message(json!({})), thought);
    assert_eq!(joined(&server.stream(CHAT, &body), "/choices/0/delta/reasoning_content"), "xx");
    for more in [
        json!({ "chat_template_kwargs": { "enable_thinking": false } }),
        json!({ "reasoning_effort": "none" }),
        json!({ "reasoning_format": "none" }),
    ] {
        assert_eq!(message(more), json!({ "role": "assistant", "content": "xx" }));
    }

    // A schema holds for the answer, and leaves the thinking free.
    let schema = json!({ "json_schema": { "const": 1 }, "ignore_eos": false });
    assert_eq!(message(schema), thought);
}
