//! Replies that are odd, broken or cut short.

use kvern_chat::{Part, Prompt, ToolChoice};
use serde_json::json;

use crate::support::{asking, calls, follow, format, guide, note, parse, tool, with_signs};

const HERMES: &str = "<tool_call> arguments </think>";
const XML: &str = "<tool_call> <parameter= </think>";
const CALL: &str =
    "<tool_call>\n{\"name\": \"note\", \"arguments\": {\"text\": \"a\"}}\n</tool_call>";

fn prompt(signs: &str) -> Prompt {
    with_signs(signs).prompt(&asking([note()])).unwrap()
}

/// The thinking, the text, and how many calls there are.
#[track_caller]
fn sorted(prompt: &Prompt, text: &str) -> (String, String, usize) {
    let reply = parse(prompt, text);
    (reply.reasoning, reply.content, reply.calls.len())
}

fn is(reasoning: &str, content: &str, calls: usize) -> (String, String, usize) {
    (reasoning.into(), content.into(), calls)
}

#[test]
fn thinking_is_set_apart() {
    let prompt = with_signs("").prompt(&asking([])).unwrap();
    assert_eq!(sorted(&prompt, "\n<think>\né < b\n</think>\n\nYes. "), is("é < b", "Yes. ", 0));
    assert_eq!(sorted(&prompt, "<think>cut </th"), is("cut </th", "", 0));
    for text in [" <thin", " a <think>b</think>", "\n", CALL] {
        assert_eq!(sorted(&prompt, text), is("", text, 0));
    }
    let opening = format("{{ messages[0].content }}<think>\n{# </think> #}");
    let (mut request, text) = (asking([]), "Hm.\n</think>\n\nNo.");
    assert_eq!(sorted(&opening.prompt(&request).unwrap(), text), is("Hm.", "No.", 0));
    request.separate_reasoning = false;
    assert_eq!(sorted(&opening.prompt(&request).unwrap(), text), is("", text, 0));
    let gemma = with_signs("<channel|>").prompt(&request).unwrap();
    assert_eq!(
        sorted(&gemma, "<|channel>thought\nHm.<channel|>No."),
        is("", "<think>\nHm.</think>No.", 0)
    );
}

#[test]
fn text_is_released_as_soon_as_it_cannot_be_a_marker() {
    let mut parser = prompt(HERMES).parser();
    assert_eq!(parser.push("a <tool"), [Part::Content("a".into())]);
    assert_eq!(parser.push("s"), [Part::Content(" <tools".into())]);
}

#[test]
fn a_call_in_the_thinking_is_made_only_if_the_reply_ends_with_it() {
    let prompt = prompt(HERMES);
    let drafted = format!("Say {CALL} then.");
    assert_eq!(sorted(&prompt, &format!("<think>{drafted}</think>No.")), is(&drafted, "No.", 0));
    assert_eq!(sorted(&prompt, &format!("<think>{CALL}</think>")), is(CALL, "", 0));
    assert_eq!(sorted(&prompt, &format!("<think>{drafted}")), is(&drafted, "", 0));
    assert_eq!(
        sorted(&prompt, &format!("<think>{drafted}\n\n{CALL}\n{CALL}\n")),
        is(&drafted, "", 2)
    );

    let mut request = asking([note()]);
    request.separate_reasoning = false;
    let text = format!("<think>{drafted}</think>No.");
    assert_eq!(sorted(&with_signs(HERMES).prompt(&request).unwrap(), &text), is("", &text, 0));
}

#[test]
fn only_one_call_is_made_where_one_is_wanted() {
    let format = with_signs(HERMES);
    let mut request = asking([note()]);
    let text = format!("On it.\n{CALL}\n{CALL}");
    assert_eq!(sorted(&format.prompt(&request).unwrap(), &text), is("", "On it.", 2));
    request.parallel_calls = false;
    assert_eq!(sorted(&format.prompt(&request).unwrap(), &text), is("", "On it.", 1));
    assert_eq!(follow(&guide(&format, &request), &text), Err(format!("\n{CALL}")));
    request.tool_choice = ToolChoice::None;
    assert_eq!(sorted(&format.prompt(&request).unwrap(), &text), is("", &text, 0));
}

#[test]
fn a_list_has_several_calls() {
    let reply = parse(
        &prompt("List of tools: "),
        r"<|tool_call_start|>[note(text='it\'s \d'), other()]<|tool_call_end|>",
    );
    assert_eq!(calls(&reply), json!([["note", { "text": r"it's \d" }], ["other", {}]]));
}

#[test]
fn an_argument_between_tags_has_its_schemas_type_however_that_is_said() {
    let level = json!({ "anyOf": [{ "$ref": "#/$defs/Level" }, { "type": "null" }] });
    let definitions = json!({ "Level": { "type": "string", "enum": ["1", "2"] } });
    let request =
        asking([tool("grade", json!({ "properties": { "new": level }, "$defs": definitions }))]);
    let format = with_signs(XML);
    let call = |value| {
        format!(
            "<tool_call>\n<function=grade>\n<parameter=new>\n{value}\n</parameter>\n</function>\n</tool_call>"
        )
    };
    for (written, value) in
        [("2", json!("2")), ("None", json!(null)), ("Nonesuch", json!("Nonesuch"))]
    {
        let reply = parse(&format.prompt(&request).unwrap(), &call(written));
        assert_eq!(calls(&reply), json!([["grade", { "new": value }]]));
        assert_eq!(
            follow(&guide(&format, &request), &call(written)).is_ok(),
            written != "Nonesuch"
        );
    }
}

#[test]
fn llama_calls_are_told_from_answers_by_their_name() {
    let prompt = prompt(r#"ipython "parameters""#);
    let text = r#" {"name": "note", "parameters": {"n": 1}}; {"type": "function", "name": "note", "parameters": {}}"#;
    assert_eq!(calls(&parse(&prompt, text)), json!([["note", { "n": 1 }], ["note", {}]]));
    for text in [
        r#"{"name": "Ada", "parameters": {}}"#,
        r#"Say {"name": "note"}"#,
        r#"{"name": "note"} and"#,
        "; a",
    ] {
        assert_eq!(sorted(&prompt, text), is("", text, 0));
    }
}

#[test]
fn a_broken_or_quoted_call_is_kept_as_text() {
    for text in [
        "See <tool_call>nonsense</tool_call> here",
        "a\n<tool_call>\n{\"name\": \"note\", \"argu",
        "a\n<tool_call>\n{\"name\": \"note\", \"arguments\": {\"text\": \"cut",
        "<tool_call>{\"name\": \"note\", \"arguments\": 5}</tool_call>",
        "Write `<tool_call>{\"name\": \"note\", \"arguments\": {}}`.",
    ] {
        assert_eq!(sorted(&prompt(HERMES), text), is("", text, 0));
    }
}

#[test]
fn a_turn_of_several_messages_is_one_reply() {
    let prompt = prompt("<|channel|>commentary <|channel|>analysis");
    let text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>\
                <|start|>assistant<|channel|>commentary to=functions.note<|message|>{}";
    assert_eq!(sorted(&prompt, text), is("Hm.", "Wait.", 1));
    assert_eq!(
        sorted(&prompt, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assis"),
        is("Hm.", "", 0)
    );
    assert_eq!(sorted(&prompt, "No header."), is("", "No header.", 0));
}

#[test]
fn thinking_is_ended_at_its_budget() {
    let format = with_signs(HERMES);
    let mut request = asking([]);
    request.thinking_budget = Some(4);
    let guide = guide(&format, &request);
    assert_eq!(follow(&guide, "<think>#%#%\n</think>Yes"), Ok(()));
    assert_eq!(follow(&guide, "<think>#%#%#\n</think>"), Err("#\n</think>".into()));
}
