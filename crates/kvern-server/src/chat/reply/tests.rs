use serde_json::json;

use super::*;
use crate::chat::tools::Function;

fn with_tools(style: CallStyle, is_parallel: bool) -> ReplyParser {
    let properties = json!({ "text": { "type": "string" }, "n": { "type": "integer" } });
    let parameters = json!({ "properties": properties });
    let functions = vec![Function { name: "note".into(), parameters, is_strict: false }];
    let tools = Tools { style, functions, is_required: false, is_parallel };
    ReplyParser::new(true, false, Some(Arc::new(tools)))
}

/// The thinking, the text and the calls, which must not depend on where tokens end.
#[track_caller]
fn parse(parser: &ReplyParser, text: &str) -> [String; 3] {
    let chars: Vec<char> = text.chars().collect();
    let in_pieces = |size: usize| {
        let (mut parser, mut sorted) = (parser.clone(), <[String; 3]>::default());
        let pieces = chars.chunks(size).map(|piece| (String::from_iter(piece), false));
        for (piece, is_last) in pieces.chain([(String::new(), true)]) {
            for part in parser.push(&piece, is_last) {
                match part {
                    Part::Reasoning(text) => sorted[0] += &text,
                    Part::Content(text) => sorted[1] += &text,
                    Part::Call(Call { name, arguments }) => sorted[2] += &(name + &arguments),
                }
            }
        }
        sorted
    };
    for size in 2..=chars.len() {
        assert_eq!(in_pieces(size), in_pieces(1), "in pieces of {size}");
    }
    in_pieces(1)
}

#[test]
fn thinking_is_set_apart() {
    let parser = ReplyParser::new(true, false, None);
    assert_eq!(parse(&parser, "\n<think>\né < b\n</think>\n\nYes. "), ["é < b", "Yes. ", ""]);
    assert_eq!(parse(&parser, "<think>cut </th"), ["cut </th", "", ""]);
    for text in [" <thin", " a <think>b</think>", "\n", "<tool_call>{}</tool_call>"] {
        assert_eq!(parse(&parser, text), ["", text, ""]);
    }
    let (opened, text) = (ReplyParser::new(true, true, None), "Hm.\n</think>\n\nNo.");
    assert_eq!(parse(&opened, text), ["Hm.", "No.", ""]);
    assert_eq!(parse(&ReplyParser::new(false, true, None), text), ["", text, ""]);
}

#[test]
fn text_is_released_as_soon_as_it_cannot_be_a_marker() {
    let mut parser = with_tools(CallStyle::Hermes, true);
    assert_eq!(parser.push("a <tool", false), [Part::Content("a".into())]);
    assert_eq!(parser.push("s", false), [Part::Content(" <tools".into())]);
}

#[test]
fn hermes_calls_are_read() {
    let text = r#"<think>a</think>On it.
<tool_call>
{"name": "note", "arguments": {"text": "</tool_call>", "n": 1}}
</tool_call>
<tool_call>{"name": "other"}"#;
    let first = r#"note{"text":"</tool_call>","n":1}"#;
    let both = format!("{first}other{{}}");
    assert_eq!(parse(&with_tools(CallStyle::Hermes, true), text), ["a", "On it.", &both]);
    assert_eq!(parse(&with_tools(CallStyle::Hermes, false), text), ["a", "On it.", first]);
}

#[test]
fn xml_calls_take_their_types_from_the_schema() {
    let call = |text: &str| {
        format!(
            "<tool_call>\n<function=note>\n<parameter=text>\n{text}\n</parameter>\n<parameter=n>\n\
             5\n</parameter>\n<parameter=x>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
        )
    };
    for text in ["5", "None", "  a\n</parameter> b</tool_call>\n"] {
        let expected = format!("note{}", json!({ "text": text, "n": 5, "x": true }));
        assert_eq!(parse(&with_tools(CallStyle::Xml, true), &call(text)), ["", "", &expected]);
    }
}

#[test]
fn llama_calls_are_told_from_answers_by_their_name() {
    let parser = with_tools(CallStyle::Llama, true);
    let text = r#" {"name": "note", "parameters": {"n": 1}}; {"name": "note", "parameters": {}}"#;
    assert_eq!(parse(&parser, text), ["", "", r#"note{"n":1}note{}"#]);
    for text in [r#"{"name": "Ada"}"#, r#"Say {"name": "note"}"#, r#"{"name": "note"} and"#] {
        assert_eq!(parse(&parser, text), ["", text, ""]);
    }
}

#[test]
fn a_broken_call_is_kept_as_text() {
    for text in [
        "See <tool_call>nonsense</tool_call> here",
        "a\n<tool_call>\n{\"name\": \"note\", \"argu",
        "<tool_call>{\"name\": \"note\", \"arguments\": 5}</tool_call>",
        "<tool_call><function=note><parameter=n>5</function></tool_call>",
    ] {
        assert_eq!(parse(&with_tools(CallStyle::Hermes, true), text), ["", text, ""]);
    }
}
