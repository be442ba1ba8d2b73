//! Plain completions, and the routes around them.

use serde_json::{Value, json};

use crate::support::{Server, joined, with};

fn greedy() -> Value {
    json!({ "prompt": "the quick", "n_predict": 24, "temperature": 0, "ignore_eos": true })
}

fn token(server: &Server, text: &str) -> Value {
    server.ask("/tokenize", &json!({ "content": text }))["tokens"][0].take()
}

#[test]
fn four_tokens_are_four_tokens_under_each_cache_type() {
    for ty in ["tbq3_0", "tbq4_0", "q4_polar", "kv4"] {
        let server = Server::tiny(&format!(
            "-ctv {ty} -np 2 -c 512 --jinja --metrics --slots -cb --no-warmup --warmup"
        ));
        let answer = server.ask("/completion", &with(&greedy(), json!({ "n_predict": 4 })));
        assert_eq!(answer["tokens_predicted"], 4, "{ty}");
        assert_eq!(answer["stop_type"], "limit");
        assert_eq!(answer["timings"]["prompt_n"], answer["tokens_evaluated"]);
        assert_eq!(server.metric("llamacpp:tokens_predicted_total"), 4.0);
    }
}

#[test]
fn every_form_of_a_prompt_and_a_response_gives_the_same_text() {
    let server = Server::tiny("");
    let whole = server.ask("/completion", &with(&greedy(), json!({ "return_tokens": true })));
    let text = whole["content"].as_str().unwrap();
    assert!(!text.is_empty() && whole["prompt"] == "<|begin|>the quick");

    let chunks = server.stream("/completions", &greedy());
    assert_eq!(joined(&chunks, "/content"), text);
    let tokens = chunks.iter().flat_map(|chunk| chunk["tokens"].as_array().unwrap().clone());
    assert_eq!(tokens.collect::<Value>(), whole["tokens"]);
    assert_eq!(chunks.iter().position(|chunk| chunk["stop"] == true), Some(chunks.len() - 1));
    assert_eq!(server.ask("/v1/completions", &greedy())["choices"][0]["text"], text);
    assert_eq!(joined(&server.stream("/v1/completions", &greedy()), "/choices/0/text"), text);

    let ids = server.ask("/tokenize", &json!({ "content": "the quick", "add_special": true }));
    assert_eq!(server.ask("/detokenize", &ids)["content"], whole["prompt"]);
    let prompts = json!({ "prompt": ["the quick", ids["tokens"], [0, "the quick"]], "seed": null });
    let answers = server.ask("/completion", &with(&greedy(), prompts));
    for index in 0..3 {
        assert!(answers[index]["content"] == text && answers[index]["index"] == index);
    }
    let fields = json!({ "response_fields": ["content", "timings/predicted_n", "none"] });
    let selected = server.ask("/completion", &with(&greedy(), fields));
    assert_eq!(selected, json!({ "content": text, "timings/predicted_n": 24 }));
}

#[test]
fn a_text_ends_at_a_stop_string_an_end_token_or_the_context() {
    let server = Server::tiny("-c 128");
    let ask = |more| server.ask("/completion", &with(&greedy(), more));
    let only_x = json!([[token(&server, "x"), 1000]]);
    let stopped = ask(json!({ "logit_bias": only_x, "stop": ["", "xxx"] }));
    assert!(stopped["content"] == "" && stopped["tokens_predicted"] == 3, "{stopped}");
    assert!(stopped["stop_type"] == "word" && stopped["stopping_word"] == "xxx");
    let held = with(&greedy(), json!({ "logit_bias": only_x, "stop": "xxy", "n_predict": 4 }));
    assert_eq!(joined(&server.stream("/completion", &held), "/content"), "xxxx");

    let ended = ask(json!({ "logit_bias": { "1": 1000 }, "ignore_eos": false }));
    assert!(ended["stop_type"] == "eos" && ended["tokens_predicted"] == 1, "{ended}");
    let full = ask(json!({ "n_predict": -1 }));
    assert!(full["stop_type"] == "limit" && full["truncated"] == true, "{full}");
    assert_eq!(ask(json!({ "n_predict": 0 }))["tokens_predicted"], 0);
}

#[test]
fn stray_bytes_become_replacement_characters() {
    let server = Server::tiny("");
    let pieces = server.ask("/tokenize", &json!({ "content": "☃", "with_pieces": true }));
    assert_eq!(pieces["tokens"][0]["piece"], json!([0xe2]));
    let bias = json!([[pieces["tokens"][0]["id"], 1000]]);
    let body = with(&greedy(), json!({ "logit_bias": bias, "n_predict": 3, "n_probs": 1 }));
    assert_eq!(server.ask("/completion", &body)["content"], "\u{fffd}".repeat(3));
    assert_eq!(joined(&server.stream("/completion", &body), "/content"), "\u{fffd}".repeat(3));
}

#[test]
fn a_common_prefix_is_reused_and_a_removed_span_is_not() {
    let server = Server::tiny("-ctk f16 -ctv f16");
    let prompt: Vec<u32> = (0..700).map(|i| 10 + i * 7 % 300).collect();
    let ask = |prompt: &[u32], reuse: bool| {
        let more = json!({ "prompt": prompt, "cache_prompt": reuse, "n_predict": 4 });
        let mut answer = server.ask("/completion", &with(&greedy(), more));
        (answer["timings"]["cache_n"].as_u64().unwrap(), answer["content"].take())
    };
    let (reused, text) = ask(&prompt, true);
    assert_eq!(reused, 0);
    assert!(matches!(ask(&prompt, true), (572.., again) if again == text));
    let cut = [&prompt[..300], &prompt[411..]].concat();
    let (reused, text) = ask(&cut, true);
    assert!((172..=300).contains(&reused), "{reused}");
    assert_eq!(ask(&cut, false), (0, text));
}

#[test]
fn probabilities_come_in_each_routes_shape() {
    let server = Server::tiny("");
    let body = with(&greedy(), json!({ "n_predict": 2, "n_probs": 3 }));
    let rows = server.ask("/completion", &body)["completion_probabilities"].take();
    let top = rows[1]["top_logprobs"].as_array().unwrap();
    assert!(top.len() == 3 && top[0]["id"] == rows[1]["id"], "{rows}");
    assert!(top[0]["logprob"].as_f64() < Some(0.0));
    assert!(top[1]["logprob"].as_f64() < top[0]["logprob"].as_f64());
    let answer = server.ask("/v1/completions", &with(&body, json!({ "logprobs": 1 })));
    let columns = &answer["choices"][0]["logprobs"];
    assert_eq!(columns["tokens"], json!([rows[0]["token"], rows[1]["token"]]));
    assert_eq!(columns["top_logprobs"][1].as_object().unwrap().len(), 1);
}

#[test]
fn flags_are_the_defaults_of_requests() {
    let server = Server::tiny("-a tiny -np 3 -c 256 -n 5 --temp 2 --top-k 7 -s 1 --ignore-eos");
    let props = server.get("/props");
    assert!(props["total_slots"] == 3 && props["default_generation_settings"]["n_ctx"] == 256);
    assert_eq!(props["default_generation_settings"]["params"]["top_k"], 7);
    assert_eq!(server.get("/v1/models")["data"][0]["id"], "tiny");
    let ask = |body| server.ask("/completion", &with(&json!({ "prompt": "a" }), body));
    let first = ask(json!({}));
    assert!(first["tokens_predicted"] == 5 && first["model"] == "tiny");
    assert_eq!(ask(json!({ "seed": 1 }))["content"], first["content"]);
    assert_ne!(ask(json!({ "seed": 2 }))["content"], first["content"]);
}

#[test]
fn yarn_lets_a_request_pass_the_trained_context() {
    let body = json!({ "prompt": vec![9; 1100], "n_predict": 2, "ignore_eos": true });
    Server::tiny("-c 4096").post("/completion", &body).refuses(400, "1024");
    let stretched = Server::tiny("-c 4096 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 1024");
    assert_eq!(stretched.ask("/completion", &body)["tokens_predicted"], 2);
}
