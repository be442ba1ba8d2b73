//! Embeddings and reranking.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Server, command, roomy};

fn floats(value: &Value) -> Vec<f64> {
    value.as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

fn normalized(values: &[f64]) -> Vec<f64> {
    let length = values.iter().map(|value| value * value).sum::<f64>().sqrt();
    values.iter().map(|value| value / length).collect()
}

#[track_caller]
fn assert_near(found: &[f64], expected: &[f64]) {
    let is_near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3);
    assert!(is_near && found.len() == expected.len(), "{found:?} is not {expected:?}");
}

#[test]
fn each_pooling_is_made_of_the_tokens_own_states() {
    let body = json!({ "input": "High water is at six." });
    let unpooled = Server::tiny("--embeddings --pooling none");
    let answer = unpooled.ask("/embedding", &body);
    let states = Vec::from_iter(answer[0]["embedding"].as_array().unwrap().iter().map(floats));
    unpooled.post("/v1/embeddings", &body).refuses(400, "use /embedding");

    let sums = Vec::from_iter(
        (0..states[0].len()).map(|index| states.iter().map(|state| state[index]).sum()),
    );
    let last = &states[states.len() - 1];
    for (flags, expected) in [("--pooling mean", &sums), ("--pooling cls", &states[0]), ("", last)]
    {
        let answer = Server::tiny(&format!("--embeddings {flags}")).ask("/v1/embeddings", &body);
        assert_near(&floats(&answer["data"][0]["embedding"]), &normalized(expected));
        assert_eq!(answer["usage"]["prompt_tokens"], states.len());
    }
    let shorter = json!({ "input": [body["input"]], "dimensions": 4 });
    let answer = Server::tiny("--embeddings").ask("/v1/embeddings", &shorter);
    assert_near(&floats(&answer["data"][0]["embedding"]), &normalized(&last[..4]));
}

#[test]
fn a_folders_own_pooling_is_the_default() {
    let model = roomy(None);
    fs::create_dir(model.path().join("1_Pooling")).unwrap();
    let config = json!({ "pooling_mode_mean_tokens": true, "pooling_mode_lasttoken": false });
    fs::write(model.path().join("1_Pooling/config.json"), config.to_string()).unwrap();
    let body = json!({ "input": "High water." });
    let own = Server::start(&mut command(model.path(), "--embeddings")).ask("/embedding", &body);
    assert_eq!(own, Server::tiny("--embeddings --pooling mean").ask("/embedding", &body));
}

#[test]
fn a_batch_may_be_longer_than_the_queue_and_keeps_its_order() {
    let server = Server::tiny("--embeddings -np 2 --max-queue 1");
    let texts = Vec::from_iter((0..50).map(|number| format!("Text {number}")));
    let answer = server.ask("/v1/embeddings", &json!({ "input": texts }));
    let alone = server.ask("/v1/embeddings", &json!({ "input": texts[37] }));
    assert_eq!(answer["data"][37]["index"], 37);
    assert_near(&floats(&answer["data"][37]["embedding"]), &floats(&alone["data"][0]["embedding"]));

    server
        .post("/v1/embeddings", &json!({ "input": vec!["a"; 2049] }))
        .refuses(400, "may have 2048");
    server.post("/v1/embeddings", &json!({ "input": "a ".repeat(9999) })).refuses(400, "exceeds");
    server.post("/v1/rerank", &json!({})).refuses(501, "--rerank");
    Server::tiny("").post("/v1/embeddings", &json!({ "input": "a" })).refuses(501, "--embeddings");
}

#[test]
fn a_rerankers_score_is_from_its_classifier() {
    let model = roomy(None);
    let embeddings = Server::tiny("--embeddings");
    let state = |text: String| {
        floats(
            &embeddings.ask("/embedding", &json!({ "content": text, "embd_normalize": -1 }))[0]["embedding"]
                [0],
        )
    };
    // The classifier's logit is the first value of the last hidden state.
    let width = state("a".into()).len();
    let weights = (0..width).flat_map(|index| f32::from(index == 0).to_le_bytes());
    let entry = json!({ "dtype": "F32", "shape": [1, width], "data_offsets": [0, 4 * width] });
    let header = json!({ "score.weight": entry }).to_string();
    let length = (header.len() as u64).to_le_bytes();
    let shard = [&length, header.as_bytes(), &Vec::from_iter(weights)].concat();
    fs::write(model.path().join("score.safetensors"), shard).unwrap();
    let path = model.path().join("model.safetensors.index.json");
    let mut index: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    index["weight_map"]["score.weight"] = "score.safetensors".into();
    fs::write(path, index.to_string()).unwrap();

    let server = Server::start(&mut command(
        model.path(),
        "--rerank --chat-template Q:{query}D:{document}?",
    ));
    let documents = ["one", "another", "a third"];
    let mut expected = Vec::from_iter(documents.iter().enumerate().map(|(index, text)| {
        (index, 1.0 / (1.0 + (-state(format!("Q:whichD:{text}?"))[0]).exp()))
    }));
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    let answer =
        server.ask("/v1/rerank", &json!({ "query": "which", "documents": documents, "top_n": 2 }));
    let bare = server
        .ask("/rerank", &json!({ "query": "which", "texts": documents, "return_text": true }));
    assert_eq!(answer["results"].as_array().unwrap().len(), 2);
    for (place, &(index, score)) in expected.iter().enumerate().take(2) {
        assert_eq!(answer["results"][place]["index"], index);
        assert_near(&[answer["results"][place]["relevance_score"].as_f64().unwrap()], &[score]);
        assert_eq!(bare[place]["text"], documents[index]);
    }
    server.post("/v1/rerank", &json!({ "query": "a", "documents": [] })).refuses(400, "1 to 2048");
}
