//! What a template can lay out, found by giving it a few small conversations.
//!
//! A template lacks an ability only if it refuses the conversation, or writes the rest of it and
//! leaves out the part in question.

use kvern::{ChatTemplate, Message};
use serde_json::{Map, Value, json};

use crate::Tool;
use crate::dialect::ThinkingSyntax;

const SYSTEM: &str = "Probe-system";
const EARLIER_SYSTEM: &str = "Probe-earlier";
const USER: &str = "Probe-user";
const TEXT: &str = "Probe-text";
const THOUGHT: &str = "Probe-thought";
const ARGUMENTS: [&str; 2] = ["Probe-first", "Probe-second"];
const RESULT: &str = "Probe-result";
const DESCRIPTION: &str = "Probe-description";

#[derive(Debug)]
pub(super) struct Abilities {
    /// A system message at the start.
    pub system: bool,
    /// Others after it, anywhere.
    pub late_system: bool,
    /// Two messages of one role in a row.
    pub repeated_roles: bool,
    pub lists_tools: bool,
    /// An assistant's `tool_calls`.
    pub calls: bool,
    /// Two of them in one message.
    pub parallel_calls: bool,
    /// Text and thinking in a message with calls, with the text before the results.
    pub text_with_calls: bool,
    /// A message with the role `tool`.
    pub results: bool,
    /// A user's message straight after one.
    pub user_after_results: bool,
    /// The field of a message from which it takes the thinking.
    pub reasoning_field: Option<&'static str>,
    /// Whether it has no such field, but leaves thinking in the text as it is.
    pub inline_thinking: bool,
    /// Whether it writes white space between the thinking and its markers.
    pub pads_thinking: bool,
    /// And between a text and a call.
    pub pads_calls: bool,
    /// The white space that it writes after thinking that is turned off, if it turns it off so.
    pub after_thinking: Option<String>,
}

struct Prober<'a>(&'a ChatTemplate);

impl Prober<'_> {
    fn render_with(&self, messages: &[Message], variables: Value) -> Option<String> {
        let mut all = super::default_variables(true);
        all.extend(variables.as_object().cloned().unwrap_or_default());
        self.0.with_variables(all).render(messages, true).ok()
    }

    /// Some templates need the tools even to lay out a call.
    fn render(&self, messages: &[Message]) -> Option<String> {
        let schema = json!({ "type": "string", "description": DESCRIPTION });
        let parameters = Map::from_iter([("properties".into(), json!({ "key": schema }))]);
        let tools = [Tool::new("probe", DESCRIPTION, parameters).definition()];
        self.render_with(messages, json!({ "tools": tools }))
    }

    /// Whether it takes the messages, and writes all of `wanted` if it writes `witness`.
    fn keeps(&self, messages: &[Message], witness: &str, wanted: &[&str]) -> bool {
        let has_all = |text: &str| wanted.iter().all(|part| text.contains(part));
        self.render(messages).is_some_and(|text| !text.contains(witness) || has_all(&text))
    }
}

/// A question, a turn with so many calls, and their results.
fn round_trip(calls: usize, text: &str, reasoning_field: Option<&str>) -> Vec<Message> {
    let id = |index: usize| format!("probe000{index}");
    let call = |index: usize| {
        let function = json!({ "name": "probe", "arguments": { "key": ARGUMENTS[index] } });
        json!({ "id": id(index), "type": "function", "function": function })
    };
    let mut turn = Message::new("assistant", text);
    turn.fields.extend((calls > 0).then(|| ("tool_calls".into(), (0..calls).map(call).collect())));
    turn.fields.extend(reasoning_field.map(|field| (field.into(), THOUGHT.into())));
    let results = (0..calls.max(1)).map(|index| {
        let mut result = Message::new("tool", RESULT);
        result.fields.insert("tool_call_id".into(), id(index).into());
        result.fields.insert("name".into(), "probe".into());
        result
    });
    [Message::new("user", USER), turn].into_iter().chain(results).collect()
}

impl Abilities {
    pub fn of(template: &ChatTemplate, thinking: &ThinkingSyntax) -> Self {
        let prober = Prober(template);
        let system = || Message::new("system", SYSTEM);
        let user = || Message::new("user", USER);
        let late = [
            Message::new("system", EARLIER_SYSTEM),
            user(),
            Message::new("assistant", TEXT),
            system(),
            user(),
        ];

        let calls = template.source().contains("tool_calls")
            && prober.keeps(&round_trip(1, "", None), RESULT, &ARGUMENTS[..1]);
        let plain = round_trip(calls.into(), if calls { "" } else { TEXT }, None);
        let with_thought = |field| prober.render(&round_trip(calls.into(), "", Some(field)));
        let reasoning =
            ["reasoning_content", "thinking", "reasoning"].into_iter().find_map(|field| {
                Some((field, with_thought(field)?.split_once(THOUGHT)?.1.to_owned()))
            });
        let reasoning_field = reasoning.as_ref().map(|(field, _)| *field);
        let with_text = prober.render(&round_trip(1, TEXT, reasoning_field));
        let after_text = with_text.as_ref().and_then(|text| Some(text.split_once(TEXT)?.1));
        let inline = [thinking.open, THOUGHT, thinking.close].concat();
        let with_inline =
            prober.render(&[user(), Message::new("assistant", inline.clone() + TEXT), user()]);
        let no_thinking = prober.render_with(&[user()], json!({ "enable_thinking": false }));
        let after_thinking = no_thinking.as_ref().and_then(|text| text.rsplit_once(thinking.close));

        Self {
            system: prober.keeps(&[system(), user()], USER, &[SYSTEM]),
            late_system: prober.keeps(&late, TEXT, &[EARLIER_SYSTEM, SYSTEM]),
            repeated_roles: prober.render(&[user(), user()]).is_some(),
            lists_tools: prober.render(&[user()]) != prober.render_with(&[user()], json!({})),
            calls,
            parallel_calls: prober.keeps(&round_trip(2, "", None), ARGUMENTS[0], &ARGUMENTS),
            text_with_calls: reasoning.is_none()
                || after_text.is_some_and(|it| it.contains(RESULT)),
            results: prober.keeps(&plain, USER, &[RESULT]),
            user_after_results: prober.render(&[plain, vec![user()]].concat()).is_some(),
            reasoning_field,
            inline_thinking: reasoning.is_none()
                && with_inline.is_some_and(|text| text.contains(&inline)),
            pads_thinking: reasoning.map_or(!thinking.padding.is_empty(), |(_, after)| {
                after.starts_with(char::is_whitespace)
            }),
            pads_calls: after_text
                .is_none_or(|after| !calls || after.starts_with(char::is_whitespace)),
            after_thinking: after_thinking
                .map(|(_, after)| after.to_owned())
                .filter(|after| after.trim().is_empty()),
        }
    }
}
