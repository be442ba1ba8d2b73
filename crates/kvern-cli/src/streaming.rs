//! Prints a text or a reply as it is generated.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use kvern::Generation;
use kvern_chat::{Answer, Part, Reply};
use serde_json::Value;

use crate::interrupt;
use crate::output::print;

const DIM: &str = "\x1b[2m";
const PLAIN: &str = "\x1b[0m";

/// Standard output, and whether a line is open on it.
#[derive(Default)]
struct Lines {
    last: Option<char>,
}

impl Lines {
    fn print(&mut self, text: &str) -> Result<()> {
        self.last = text.chars().last().or(self.last);
        print(text)
    }

    fn end_line(&mut self) -> Result<()> {
        if self.last == Some('\n') { Ok(()) } else { self.print("\n") }
    }
}

pub fn text(generation: &mut Generation<'_>) -> Result<()> {
    let mut lines = Lines::default();
    while let Some(text) = generation.next_text()? {
        lines.print(text)?;
    }
    lines.end_line()
}

/// Thinking that is set apart goes to standard error. Each call is a line of JSON, once it is whole.
/// It ends early at a Ctrl-C that is [caught](interrupt::catch), and the reply then has only its whole calls.
pub fn answer(answer: &mut Answer<'_>) -> Result<Reply> {
    let mut lines = Lines::default();
    let mut reply = Reply::default();
    let mut was_thinking = false;
    // There is nowhere to report a failure of standard error.
    let aside = |text: &str| drop(io::stderr().write_all(text.as_bytes()));
    let is_styled =
        io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    let mut whole_calls = 0;
    while !interrupt::is_pending()
        && let Some(part) = answer.next_part()?
    {
        reply.push(&part);
        whole_calls += usize::from(part == Part::CallEnd);
        let is_thinking = matches!(part, Part::Reasoning(_));
        if std::mem::replace(&mut was_thinking, is_thinking) && !is_thinking {
            aside("\n\n");
        }
        match (&part, reply.calls.last()) {
            (Part::Reasoning(text), _) if is_styled => aside(&format!("{DIM}{text}{PLAIN}")),
            (Part::Reasoning(text), _) => aside(text),
            (Part::Content(text) | Part::CallBroken(text), _) => lines.print(text)?,
            (Part::CallEnd, Some(call)) => {
                if lines.last.is_some() {
                    lines.end_line()?;
                }
                let name = Value::from(call.name.as_str());
                lines.print(&format!("{{\"name\":{name},\"arguments\":{}}}\n", call.arguments))?;
            }
            _ => {}
        }
    }
    aside(if was_thinking { "\n" } else { "" });
    reply.calls.truncate(whole_calls);
    lines.end_line().map(|()| reply)
}
