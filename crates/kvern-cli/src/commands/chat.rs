//! `kvern chat`: a turn for each line of standard input.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, anyhow};
use kvern::{Generator, Message};
use kvern_chat::{ChatFormat, ChatRequest};

use crate::flags::{
    AnswerFlags, ChatFlags, DraftFlags, ModelFlags, PromptFlags, RopeFlags, SamplingFlags,
    SessionFlags,
};
use crate::output::note;
use crate::{start_up, streaming};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt: PromptFlags,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    drafts: DraftFlags,
}

pub fn execute(args: &Args) -> Result<()> {
    let mut first_turn = args.prompt.prompt()?;
    let system = args.prompt.system_prompt()?.map(|text| Message::new("system", text));
    let files = args.model.open_with(args.drafts.wanted())?;
    let (model, drafts) = args.drafts.load(&files, &args.model, &args.rope)?;
    let tokenizer = files.tokenizer()?;
    let format = match args.chat.format(&files, &tokenizer)? {
        Some(format) => format,
        None => {
            note!("note: the model has no chat template, so it gets ChatML: see --chat-template");
            ChatFormat::of(&files, &tokenizer)?
        }
    };
    let mut request = args.chat.request(&args.answer)?;
    request.messages.extend(system.clone());
    let sampling = args.sampling.options(&files, &model, &tokenizer)?;
    let generator = start_up::generator(&model, &tokenizer, &args.session, drafts, sampling, &[])?;
    let mut chat = Chat { args, generator, format, request, awaited_results: 0 };

    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        note!("\nEnd a line with \\ to add another. /clear starts over; /exit or Ctrl-D leaves.");
    }
    loop {
        let marker = if chat.awaited_results > 0 { "\nresult> " } else { "\n> " };
        let turn = match first_turn.take() {
            None => read_turn(is_interactive.then_some(marker))?,
            given => given,
        };
        let Some(text) = turn else { return Ok(()) };
        match text.trim() {
            "" if chat.awaited_results == 0 => {}
            "/exit" => return Ok(()),
            "/clear" => {
                chat.request.messages = Vec::from_iter(system.clone());
                chat.awaited_results = 0;
            }
            _ => match chat.take_turn(text) {
                // A person can still shorten the turn or start over; a script would go on blindly.
                Err(error) if is_interactive && is_too_long(&error) => {
                    note!("{error}: say less, /clear, or start again with a larger -c");
                }
                outcome => outcome?,
            },
        }
    }
}

struct Chat<'a> {
    args: &'a Args,
    generator: Generator,
    format: ChatFormat,
    request: ChatRequest,
    /// How many of the next turns are the results of the model's calls.
    awaited_results: usize,
}

impl Chat<'_> {
    /// After an error, the conversation is as it was.
    fn take_turn(&mut self, text: String) -> Result<()> {
        let role = if self.awaited_results > 0 { "tool" } else { "user" };
        self.request.messages.push(Message::new(role, text));
        if self.awaited_results > 1 {
            self.awaited_results -= 1;
            return Ok(());
        }
        let (stop, max_tokens) = (self.args.answer.stop_strings(), self.args.sampling.n_predict.0);
        let answer = self.format.answer(&mut self.generator, &self.request, &stop, max_tokens);
        let mut answer = answer.inspect_err(|_| drop(self.request.messages.pop()))?;
        streaming::answer(&mut answer)?;
        let summary = answer.generation().summary();
        let reply = answer.into_reply();
        self.awaited_results = reply.calls.len();
        self.request.messages.push(reply.into_message());
        start_up::log_summary(summary, self.generator.session());
        Ok(())
    }
}

fn is_too_long(error: &anyhow::Error) -> bool {
    matches!(crate::engine_error(error), Some(kvern::Error::ContextFull { .. }))
}

/// `None` at the end of the input.
fn read_turn(marker: Option<&str>) -> Result<Option<String>> {
    if let Some(marker) = marker {
        let _ = io::stderr().write_all(marker.as_bytes());
    }
    let mut turn = String::new();
    for line in io::stdin().lines() {
        let line = line.map_err(|error| anyhow!("cannot read standard input: {error}"))?;
        match line.strip_suffix('\\') {
            Some(start) => turn.extend([start, "\n"]),
            None => return Ok(Some(turn + &line)),
        }
    }
    Ok(Some(turn).filter(|turn| !turn.is_empty()))
}
