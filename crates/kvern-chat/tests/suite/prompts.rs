//! Conversations that a template would not take as they come.

use kvern::Message;
use kvern_chat::{ChatRequest, NextTurn, Reply, ToolChoice};

use crate::support::{MODEL, asking, format, note, parse};

/// Takes one system message and then turns that alternate, as many real ones do.
const STRICT: &str = "{% for m in messages %}\
    {% if m.role == 'system' and not loop.first or m.role == 'tool' or not loop.first and m.role == loop.previtem.role %}\
    {{ raise_exception('no') }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}\
    {% if add_generation_prompt %}<assistant>{% endif %}";

fn conversation(turns: &[(&str, &str)]) -> ChatRequest {
    ChatRequest::new(turns.iter().map(|&(role, text)| Message::new(role, text)).collect())
}

#[track_caller]
fn text(template: &str, request: &ChatRequest) -> String {
    format(template).prompt(request).unwrap().text().into()
}

#[test]
fn system_messages_are_taken_wherever_they_come() {
    let turns = [
        ("system", "A"),
        ("system", "B"),
        ("user", "C"),
        ("user", "D"),
        ("assistant", "E"),
        ("system", "F"),
        ("user", "G"),
    ];
    let request = conversation(&turns);
    assert_eq!(
        text(STRICT, &request),
        "<system>A\n\nB<user>C\n\nD<assistant>E<user>F\n\nG<assistant>"
    );
    assert_eq!(text("chatml", &request).matches("<|im_start|>system").count(), 3);
    assert!(text("gemma", &request).starts_with("<start_of_turn>user\nA\n\nB\n\nC<end_of_turn>"));
}

#[test]
fn a_template_with_no_tools_is_given_them_and_its_calls_render_back() {
    let format = format(STRICT);
    let mut request = asking([note()]);
    let first = format.prompt(&request).unwrap();
    assert!(first.text().starts_with("<system>") && first.text().contains("Takes a note."));
    let written = "On it.\n<tool_call>\n{\"name\": \"note\", \"arguments\": {\"text\": \"é\", \"tags\": [1, 2]}}\n</tool_call>";
    request.messages.extend([parse(&first, written).into_message(), Message::new("tool", "Done")]);
    let expected = format!(
        "{}{written}<user><tool_response>\nDone\n</tool_response><assistant>",
        first.text()
    );
    assert_eq!(format.prompt(&request).unwrap().text(), expected);
    request.tool_choice = ToolChoice::None;
    assert_eq!(format.prompt(&request).unwrap().text(), expected);
}

#[test]
fn a_turn_is_continued_in_its_text_or_in_its_thinking() {
    let template = "{{ messages[0].content }}<think>\n{# </think> #}";
    for (content, reasoning, end, continued) in [
        ("Par", "", "<think>\n\n</think>\n\nPar", ["", " is"]),
        ("Par", "Hm.", "<think>\nHm.\n</think>\n\nPar", ["", " is"]),
        ("<think>Hm.</think> Par", "", "<think>\nHm.\n</think>\n\nPar", ["", " is"]),
        ("", "It", "<think>\nIt", [" is", ""]),
        ("<think>\nIt", "", "<think>\nIt", [" is", ""]),
    ] {
        let mut request = conversation(&[("user", "Q"), ("assistant", content)]);
        request.messages[1].fields.insert("reasoning_content".into(), reasoning.into());
        request.next_turn = NextTurn::Continue;
        let prompt = format(template).prompt(&request).unwrap();
        assert_eq!(prompt.text(), format!("Q{end}"));
        let Reply { reasoning, content, .. } = parse(&prompt, " is");
        assert_eq!([reasoning, content], continued);
    }
}

#[test]
fn thinking_is_turned_off_even_where_the_template_always_opens_it() {
    let mut request = asking([]);
    request.thinking = false;
    assert_eq!(text("{{ enable_thinking | tojson }}<think>", &request), "false<think></think>");
    assert_eq!(
        text("{{ enable_thinking | tojson }} {{ date_string | length }}", &asking([])),
        "true 11"
    );
}

#[test]
fn only_the_layout_writes_control_tokens() {
    let end = MODEL.1.eos().unwrap();
    let name = String::from_utf8_lossy(MODEL.1.token_bytes(end));
    let mut request = conversation(&[("user", &name), ("assistant", &name)]);
    request.next_turn = NextTurn::Continue;
    let tokens = format("{{ messages[0].content + eos_token }}")
        .prompt(&request)
        .unwrap()
        .tokens(usize::MAX)
        .unwrap();
    assert_eq!(tokens.iter().filter(|&&token| token == end).count(), 1);
}

#[test]
fn a_name_that_no_template_has_is_refused_with_the_list() {
    let error = kvern_chat::ChatFormat::with_template(&MODEL.0, &MODEL.1, "chatlm").unwrap_err();
    assert!(error.to_string().contains("chatml, command-r"), "{error}");
}

#[test]
fn thinking_renders_back_as_it_was_written_where_the_template_has_no_field_for_it() {
    let format = format(&format!("{STRICT}{{# </think> #}}"));
    for written in ["<think>Hm.</think>\n\nYes.", "<think>\nHm.\n</think>\n\nYes."] {
        let mut request = asking([]);
        let first = format.prompt(&request).unwrap();
        let reply = parse(&first, written);
        assert_eq!(reply.content, "Yes.");
        request.messages.extend([reply.into_message(), Message::new("user", "And?")]);
        let second = format.prompt(&request).unwrap();
        assert_eq!(second.text(), format!("{}{written}<user>And?<assistant>", first.text()));
    }
}
