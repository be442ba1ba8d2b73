//! Rearranges a conversation into one that a template takes.
//!
//! Each change depends only on a message and those beside it. So when a conversation grows, its
//! prompt keeps its start, and the cache is reused.

use std::collections::{HashMap, VecDeque};

use kvern::Message;
use serde_json::Value;

use super::Layout;
use super::inline::tool_instructions;
use crate::dialect::THINK;

pub(super) const CALLS: &str = "tool_calls";
pub(super) const REASONING: &str = "reasoning_content";
const CALL_ID: &str = "tool_call_id";

impl Layout {
    /// `tools` are the definitions of those to list.
    pub(super) fn adapt(&self, mut messages: Vec<Message>, tools: &[Value]) -> Vec<Message> {
        self.link_results(&mut messages);
        if !tools.is_empty() && self.needs_instructions() {
            let first_other = messages.iter().position(|message| message.role != "system");
            let instructions = tool_instructions(tools);
            match first_other.unwrap_or(messages.len()).checked_sub(1) {
                Some(last) => append(&mut messages[last], Message::new("system", instructions)),
                None => messages.insert(0, Message::new("system", instructions)),
            }
        }
        if self.writes_calls() && !self.abilities.parallel_calls {
            messages = one_call_each(messages);
        }

        let mut adapted: Vec<Message> = Vec::with_capacity(messages.len());
        let mut is_last_relabelled = false;
        for mut message in messages {
            let is_at_start =
                adapted.last().is_none_or(|last| adapted.len() == 1 && last.role == "system");
            let is_relabelled = self.relabel(&mut message, is_at_start);
            if message.role == "assistant" {
                self.adapt_turn(&mut message);
            }
            match adapted.last_mut() {
                Some(last)
                    if self.must_join(last, &message, is_relabelled || is_last_relabelled) =>
                {
                    append(last, message);
                }
                _ => adapted.push(message),
            }
            is_last_relabelled = is_relabelled;
        }
        adapted
    }

    /// Gives a role that the template lacks to the user, and says whether it did.
    fn relabel(&self, message: &mut Message, is_at_start: bool) -> bool {
        let abilities = &self.abilities;
        match message.role.as_str() {
            "system" if abilities.system && (is_at_start || abilities.late_system) => return false,
            "system" => {}
            "tool" if self.has_own_calls && abilities.results => return false,
            "tool" => {
                message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
                message.fields.clear();
            }
            _ => return false,
        }
        message.role = "user".into();
        true
    }

    fn must_join(&self, last: &Message, next: &Message, is_either_relabelled: bool) -> bool {
        let abilities = &self.abilities;
        match (last.role.as_str(), next.role.as_str()) {
            ("system", "system") => !abilities.late_system,
            ("user", "user") => is_either_relabelled || !abilities.repeated_roles,
            ("assistant", "assistant") => {
                !abilities.repeated_roles && !last.fields.contains_key(CALLS)
            }
            ("tool", "user") => !abilities.user_after_results,
            _ => false,
        }
    }

    /// Puts an assistant's thinking and calls where the template looks for them.
    fn adapt_turn(&self, turn: &mut Message) {
        let mut reasoning = take_reasoning(turn, *self.dialect.thinking != THINK);
        let has_calls = turn.fields.contains_key(CALLS);
        if has_calls && self.writes_calls() && !self.abilities.text_with_calls {
            let text = std::mem::take(&mut turn.content);
            reasoning = join(reasoning, &text);
        }
        match self.abilities.reasoning_field {
            _ if reasoning.is_empty() => {}
            Some(field) => _ = turn.fields.insert(field.into(), reasoning.into()),
            None if self.thinks => self.inline_reasoning(turn, &reasoning),
            None => _ = turn.fields.insert(REASONING.into(), reasoning.into()),
        }
        if !self.writes_calls()
            && let Some(Value::Array(calls)) = turn.fields.remove(CALLS)
        {
            self.inline_calls(turn, &calls);
        }
    }

    /// Gives each call an id, and each result the id and name of its call. Templates look for any of
    /// them. A result with no id is that of the first call that has none yet.
    fn link_results(&self, messages: &mut [Message]) {
        // Mistral's older templates refuse an id that is not nine letters or digits.
        let needs_short_ids = self.template.source().contains("length 9");
        let mut known: HashMap<String, (String, Value)> = HashMap::new();
        let mut unanswered = VecDeque::new();
        let mut count = 0;
        for message in messages {
            if let Some(calls) = message.fields.get_mut(CALLS).and_then(Value::as_array_mut) {
                unanswered.clear();
                for call in calls.iter_mut().filter(|call| call.is_object()) {
                    count += 1;
                    let given = call["id"].as_str().unwrap_or_default().to_owned();
                    if given.is_empty() || needs_short_ids {
                        call["id"] = format!("call{:05}", count % 100_000).into();
                    }
                    let id = call["id"].as_str().unwrap_or_default().to_owned();
                    unanswered.push_back((id.clone(), call["function"]["name"].clone()));
                    known.insert(given, (id, call["function"]["name"].clone()));
                }
            } else if message.role == "tool" {
                let given = message.fields.get(CALL_ID).and_then(Value::as_str);
                let next = unanswered.pop_front();
                let call = match given.filter(|id| !id.is_empty()) {
                    Some(id) => known.get(id).cloned(),
                    None => next,
                };
                if let Some((id, name)) = call {
                    message.fields.insert(CALL_ID.into(), id.into());
                    message.fields.entry("name").or_insert(name);
                }
            }
        }
    }
}

/// Takes a turn's thinking out of its field. With `from_text`, also out of `<think>` tags at the
/// start of its text, where a client that does not set thinking apart keeps it.
pub(super) fn take_reasoning(turn: &mut Message, from_text: bool) -> String {
    if let Some(Value::String(reasoning)) = turn.fields.remove(REASONING)
        && !reasoning.is_empty()
    {
        return reasoning;
    }
    let opened = turn.content.trim_start().strip_prefix(THINK.open).filter(|_| from_text);
    let Some((reasoning, text)) = opened.and_then(|rest| rest.split_once(THINK.close)) else {
        return String::new();
    };
    let reasoning = reasoning.trim().to_owned();
    turn.content = text.trim_start().to_owned();
    reasoning
}

fn join(first: String, second: &str) -> String {
    let seam = if first.is_empty() || second.is_empty() { "" } else { "\n\n" };
    first + seam + second
}

fn append(message: &mut Message, next: Message) {
    message.content = join(std::mem::take(&mut message.content), &next.content);
    let start = message.content.len() - next.content.len();
    message.markers.extend(next.markers.iter().map(|marker| start + marker));
    for (name, value) in next.fields {
        message.fields.entry(name).or_insert(value);
    }
}

/// Makes a turn of each call, followed by its result.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = message.fields.get_mut(CALLS).and_then(Value::as_array_mut);
        let Some(calls) = calls.filter(|calls| calls.len() > 1).map(std::mem::take) else {
            split.push(message);
            continue;
        };
        let mut results = Vec::new();
        while let Some(result) = messages.next_if(|next| next.role == "tool") {
            results.push(Some(result));
        }
        let id_of = |result: &Message| result.fields.get(CALL_ID).map(Value::to_string);
        let places: HashMap<_, _> = results.iter().flatten().map(id_of).zip(0..).collect();
        for call in calls {
            let place = places.get(&Some(call["id"].to_string()));
            let mut turn = std::mem::replace(&mut message, Message::new("assistant", ""));
            turn.fields.insert(CALLS.into(), vec![call].into());
            split.push(turn);
            split.extend(place.and_then(|&place: &usize| results[place].take()));
        }
        split.extend(results.into_iter().flatten());
    }
    split
}
