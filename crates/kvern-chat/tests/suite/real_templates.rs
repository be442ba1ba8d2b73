//! An agent's conversation through each of the templates that llama.cpp has collected.
//!
//! `KVERN_LLAMA_CPP_MODELS` is the `models` folder of its source. Without it these do nothing.

use std::path::PathBuf;
use std::{env, fs};

use kvern::Message;
use kvern_chat::{ChatFormat, ChatRequest, Part, Reply};
use serde_json::json;

use crate::support::{calls, follow, format, guide, note, parse};

/// The templates of the families that kvern runs, and whether a turn with thinking and a call renders
/// back so that the next prompt goes on from the last.
const OURS: [(&str, bool); 19] = [
    ("Qwen-Qwen2.5-7B-Instruct", true),
    ("Qwen-Qwen3-0.6B", true),
    ("Qwen3-Coder", true),
    ("Qwen3.5-4B", true),
    ("GLM-4.7-Flash", true),
    ("Spark2.5", true),
    ("LFM2-8B-A1B", true),
    ("LFM2.5-8B-A1B", true),
    ("google-gemma-4-31B-it", true),
    ("ibm-granite-granite-3.3-2B-Instruct", true),
    ("ibm-granite-granite-4.0", true),
    ("meta-llama-Llama-3.1-8B-Instruct", true),
    ("meta-llama-Llama-3.2-3B-Instruct", true),
    ("Mistral-Small-3.2-24B-Instruct-2506", true),
    ("mistralai-Ministral-3-14B-Reasoning-2512", true),
    ("unsloth-mistral-Devstral-Small-2507", true),
    ("muse-glimmer", true),
    ("openai-gpt-oss-120b", true),
    // It moves the system message into the last of the user's.
    ("mistralai-Mistral-Nemo-Instruct-2407", false),
];

fn templates() -> Vec<(String, ChatFormat)> {
    let Some(models) = env::var_os("KVERN_LLAMA_CPP_MODELS") else { return Vec::new() };
    let paths = fs::read_dir(PathBuf::from(models).join("templates"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    let load = |path: PathBuf| {
        (
            path.file_stem().unwrap().to_string_lossy().into_owned(),
            format(&fs::read_to_string(path).unwrap()),
        )
    };
    paths.map(load).collect()
}

fn question() -> ChatRequest {
    let turns = [
        ("system", "Rule one."),
        ("system", "Rule two."),
        ("user", "Place."),
        ("user", "Question."),
    ];
    let mut request = ChatRequest::new(turns.map(|(role, text)| Message::new(role, text)).into());
    request.tools.push(note());
    request
}

fn turn(reasoning: &str, content: &str, texts: &[&str]) -> Message {
    let call = |text| {
        let arguments = json!({ "n": 25, "tags": ["a"], "text": text }).to_string();
        [Part::CallStart("note".into()), Part::CallArguments(arguments)]
    };
    let said = [Part::Reasoning(reasoning.into()), Part::Content(content.into())];
    Reply::from_iter(said.into_iter().chain(texts.iter().flat_map(call))).into_message()
}

#[test]
fn every_template_takes_what_agents_send() {
    let mut request = question();
    request.messages.extend([
        turn("Hm.", "On it.", &["First call", "Second call"]),
        Message::new("tool", "First result"),
        Message::new("tool", "Second result"),
        Message::new("user", "Reminder."),
        Message::new("assistant", "Answer."),
        Message::new("system", "Rule three."),
        Message::new("user", "Again."),
    ]);
    let wanted = [
        "Rule one.",
        "Rule two.",
        "Rule three.",
        "Place.",
        "Question.",
        "Takes a note.",
        "First call",
        "Second call",
        "First result",
        "Second result",
        "Reminder.",
        "Answer.",
        "Again.",
    ];
    let mut faults = Vec::new();
    for (name, format) in templates() {
        match format.prompt(&request) {
            Ok(prompt) => {
                let lost = wanted.iter().filter(|part| !prompt.text().contains(**part));
                faults.extend(lost.map(|part| format!("{name} loses {part:?}")));
            }
            Err(error) => faults.push(format!("{name}: {error}")),
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn what_a_template_writes_for_a_call_is_read_and_allowed() {
    for (name, format) in templates() {
        let Some((_, keeps_prefix)) = OURS.iter().find(|(ours, _)| *ours == name) else { continue };
        let mut request = question();
        let first = format.prompt(&request).unwrap();
        let signs = ["</think>", "<channel|>", "[THINK]", "<|channel|>analysis", "to=self"];
        let thinks = signs.iter().any(|sign| format.template().source().contains(sign));
        let reasoning = if thinks { "Hm." } else { "" };
        request.messages.extend([turn(reasoning, "", &["Call"]), Message::new("tool", "Result")]);
        let second = format.prompt(&request).unwrap();
        let Some(rest) = second.text().strip_prefix(first.text()) else {
            assert!(!keeps_prefix, "{name}:\n{}\n\n{}", first.text(), second.text());
            continue;
        };

        let ends = [
            "<|im_end|>",
            "<|eot",
            "<|eom_id|>",
            "<|call|>",
            "<|end_of_text|>",
            "<|tool_response>",
            "<|observation|>",
            "<｜end",
        ];
        let end =
            ends.iter().chain(&["<|finish|>"]).filter_map(|end| rest.find(end)).min().unwrap();
        let written = &rest[..end];
        let reply = parse(&first, written);
        assert_eq!(
            calls(&reply),
            json!([["note", { "n": 25, "tags": ["a"], "text": "Call" }]]),
            "{name}: {written}"
        );
        assert_eq!((&*reply.reasoning, &*reply.content), (reasoning, ""), "{name}: {written}");
        assert_eq!(follow(&guide(&format, &question()), written), Ok(()), "{name}: {written}");
    }
}
