//! What a completion tells beside its text: progress, times, its prompt, and why it was refused.

use serde_json::json;

use crate::support::{CHAT, Server, hello, joined, with};

#[test]
fn a_stream_reports_its_prompts_progress_and_each_tokens_times() {
    let server = Server::tiny("-ub 32");
    let wishes = json!({ "return_progress": true, "timings_per_token": true, "ignore_eos": true, "cache_prompt": false });
    let body = with(&with(&hello(), wishes), json!({ "prompt": "a b ".repeat(30) }));
    for route in ["/completion", "/v1/completions", CHAT] {
        let chunks = server.stream(route, &body);
        let progress =
            Vec::from_iter(chunks.iter().filter_map(|chunk| chunk.get("prompt_progress")));
        assert_eq!(progress[0]["processed"], 0, "{route}");
        assert_eq!(progress[progress.len() - 1]["processed"], progress[0]["total"], "{route}");
        let counts = chunks.iter().filter_map(|chunk| chunk["timings"]["predicted_n"].as_u64());
        let counts = Vec::from_iter(counts.filter(|&count| count > 0));
        assert!(
            counts.len() > 3 && counts.is_sorted() && counts.last() == Some(&8),
            "{route}: {counts:?}"
        );
    }
}

#[test]
fn echo_gives_the_prompt_and_what_the_model_would_have_said_of_it() {
    let server = Server::tiny("");
    let body = json!({ "prompt": [1, 70, 71], "max_tokens": 3, "temperature": 0, "logprobs": 2, "ignore_eos": true });
    let plain = server.ask("/v1/completions", &body)["choices"][0]["logprobs"].take();
    let generated = plain["content"].as_array().unwrap().iter().map(|token| token["id"].clone());
    let whole = Vec::from_iter([1, 70, 71].map(Into::into).into_iter().chain(generated));
    let echoed = with(&body, json!({ "prompt": whole, "echo": true, "max_tokens": 0 }));
    let scores = server.ask("/v1/completions", &echoed)["choices"][0]["logprobs"].take();
    assert!(
        scores["token_logprobs"][0].is_null() && scores["tokens"].as_array().unwrap().len() == 6
    );
    for index in 0..3 {
        let [found, expected] =
            [&scores["token_logprobs"][3 + index], &plain["token_logprobs"][index]];
        assert!((found.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 0.01);
    }

    let body = json!({ "prompt": "Once more", "max_tokens": 4, "temperature": 0 });
    let text = joined(&server.stream("/v1/completions", &body), "/choices/0/text");
    let echoed = server.stream("/v1/completions", &with(&body, json!({ "echo": true })));
    assert_eq!(joined(&echoed, "/choices/0/text"), format!("Once more{text}"));
}

#[test]
fn dry_leaves_a_repetition_alone_only_across_a_breaker() {
    let server = Server::tiny("");
    let ask = |breakers| {
        let dry = json!({ "dry_multiplier": 1000, "dry_sequence_breakers": breakers });
        let body = json!({ "prompt": "#%&#%", "n_predict": 1, "temperature": 0, "logit_bias": [["&", 100]] });
        server.ask("/completion", &with(&body, dry))["content"] == "&"
    };
    assert!(!ask(json!(["\n"])) && ask(json!(["#"])) && ask(json!(["#%"])) && ask(json!(["&"])));
}

#[test]
fn a_larger_context_is_advised_only_where_it_would_help() {
    let body = json!({ "prompt": "a ".repeat(9999) });
    Server::tiny("-c 128").post("/completion", &body).refuses(400, "a larger -c");
    Server::tiny("-c 100000").post("/completion", &body).refuses(400, "trained for");
}
