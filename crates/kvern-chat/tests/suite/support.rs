//! A tokenizer that spells anything, and ways to play a model's part.

use std::sync::LazyLock;

use kvern::Constraint;
use kvern::{EncodeOptions, Message, ModelFiles, Tokenizer};
use kvern_chat::{ChatFormat, ChatRequest, Guide, Prompt, Reply, Tool};
use serde_json::{Value, json};

pub static MODEL: LazyLock<(ModelFiles, Tokenizer)> = LazyLock::new(|| {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/families/qwen3/hf");
    let files = ModelFiles::open(path).unwrap();
    let tokenizer = files.tokenizer().unwrap();
    (files, tokenizer)
});

pub fn format(template: &str) -> ChatFormat {
    ChatFormat::with_template(&MODEL.0, &MODEL.1, template).unwrap()
}

/// A template that has nothing but the signs of a dialect.
pub fn with_signs(signs: &str) -> ChatFormat {
    format(&format!("{{# {signs} #}}{{{{ tools }}}}{{{{ messages[-1].content }}}}"))
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool::new(name, "Takes a note.", parameters.as_object().unwrap().clone())
}

pub fn note() -> Tool {
    let properties = json!({
        "text": { "type": "string", "description": "What to note." },
        "n": { "type": "integer", "minimum": 1, "description": "How often." },
        "urgent": { "type": "boolean", "description": "Whether it is." },
        "tags": { "type": "array", "items": { "type": "string" }, "description": "Its tags." },
    });
    tool("note", json!({ "properties": properties, "required": ["text"] }))
}

pub fn asking(tools: impl IntoIterator<Item = Tool>) -> ChatRequest {
    let mut request = ChatRequest::new(vec![Message::new("user", "Go on.")]);
    request.tools.extend(tools);
    request
}

/// The reply, which must not depend on where tokens end.
#[track_caller]
pub fn parse(prompt: &Prompt, text: &str) -> Reply {
    let characters = Vec::from_iter(text.chars());
    let in_pieces = |size: usize| {
        let mut parser = prompt.parser();
        let mut parts = Vec::new();
        for piece in characters.chunks(size) {
            parts.extend(parser.push(&String::from_iter(piece)));
        }
        Reply::from_iter(parts.into_iter().chain(parser.finish("")))
    };
    let whole = Reply::from_iter(prompt.parser().finish(text));
    for size in [1, 2, 3, 5, 7, 16] {
        assert_eq!(in_pieces(size), whole, "in pieces of {size}");
    }
    whole
}

/// Each call's name and arguments.
#[track_caller]
pub fn calls(reply: &Reply) -> Value {
    let arguments = |json: &str| serde_json::from_str::<Value>(json).expect(json);
    reply.calls.iter().map(|call| json!([call.name, arguments(&call.arguments)])).collect()
}

#[track_caller]
pub fn guide(format: &ChatFormat, request: &ChatRequest) -> Guide {
    let rules = format.prompt(request).unwrap().rules().unwrap().unwrap();
    format.compiler().compile(&rules).unwrap()
}

/// Gives a guide a text and its end. The error is the text from the first token that it forbids on.
#[track_caller]
pub fn follow(guide: &Guide, text: &str) -> Result<(), String> {
    let tokenizer = &MODEL.1;
    let mut guide = guide.clone();
    let mut tokens = tokenizer.encode(text, EncodeOptions::default());
    tokens.extend(tokenizer.eos());
    for (index, &token) in tokens.iter().enumerate() {
        let mut logits = vec![0.0; tokenizer.vocab_size()];
        guide.restrict(&mut logits).unwrap();
        let is_allowed = guide.allows(token).unwrap().unwrap();
        assert_eq!(is_allowed, logits[token as usize] == 0.0, "token {index} of {text:?}");
        assert!(!guide.is_free() || logits.iter().all(|&logit| logit == 0.0));
        if !is_allowed {
            return Err(tokenizer.decode(&tokens[index..]));
        }
        if index + 1 < tokens.len() {
            guide.accept(token).unwrap();
        }
    }
    Ok(())
}
