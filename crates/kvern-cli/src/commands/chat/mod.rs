//! `kvern chat`: a conversation, and the commands that change it.

mod input;
mod transcript;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kvern::{Generator, Message};
use kvern_chat::{ChatFormat, ChatRequest};

use self::input::Input;
use crate::flags::{
    AnswerFlags, ChatFlags, DraftFlags, ModelFlags, PromptFlags, RopeFlags, SamplingFlags,
    SessionFlags,
};
use crate::output::{ClosedPipe, note};
use crate::{interrupt, start_up, streaming};

const HELP: &str = "\
/regen        answers the last turn again
/read FILE    puts a file's text before your next turn
/save FILE    writes the conversation as JSON
/load FILE    goes on from such a file
/clear        starts over
/exit         leaves, as Ctrl-D does
Ctrl-C stops an answer, and Up brings back what you have typed. A paste may have any number of lines;
to type another, end one with \\.";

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
    let first_turn = args.prompt.prompt()?;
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
    let mut input = Input::open()?;
    if input.is_interactive() {
        request.separate_reasoning = args.chat.separates_reasoning().unwrap_or(true);
        interrupt::catch()?;
        note!("\n/help lists the commands. Ctrl-C stops an answer; /exit or Ctrl-D leaves.");
    }
    let mut chat = Chat { args, generator, format, request, system, attached: String::new() };

    if let Some(text) = first_turn {
        chat.take_turn(text).or_else(|error| report(error, &input))?;
    }
    loop {
        if input.is_interactive() {
            note!("");
        }
        let Some(text) = input.turn(if chat.awaited_results() > 0 { "result> " } else { "> " })?
        else {
            return Ok(());
        };
        interrupt::clear();
        let (word, rest) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
        let outcome = match (word, rest.trim()) {
            ("", _) if chat.awaited_results() == 0 => continue,
            ("/exit", "") => return Ok(()),
            ("/help", "") => {
                note!("{HELP}");
                continue;
            }
            ("/clear", "") => {
                chat.start_from(Vec::from_iter(chat.system.clone()));
                continue;
            }
            ("/regen", "") => chat.answer_again(),
            ("/read", name) => path(word, name).and_then(|path| chat.attach(path)),
            ("/save", name) => path(word, name).and_then(|path| chat.save(path)),
            ("/load", name) => path(word, name).and_then(|path| chat.load(path)),
            _ => chat.take_turn(text),
        };
        outcome.or_else(|error| report(error, &input))?;
    }
}

/// A person can try something else, and still save the conversation. A script would go on blindly.
fn report(error: anyhow::Error, input: &Input) -> Result<()> {
    match crate::engine_error(&error) {
        _ if !input.is_interactive() || error.is::<ClosedPipe>() => return Err(error),
        Some(kvern::Error::ContextFull { .. }) => {
            note!("{error}: say less, /clear, or /save and start again with a larger -c")
        }
        Some(kvern::Error::Cancelled) => note!("Stopped."),
        _ => note!("{}", crate::error_line(&error)),
    }
    Ok(())
}

/// A command's file. A terminal puts quotes around one that is dropped on it.
fn path(command: &str, name: &str) -> Result<PathBuf> {
    let name = name.trim_matches(['"', '\'']);
    ensure!(!name.is_empty(), "{command} needs a file's name");
    let in_home = name.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Ok(in_home.unwrap_or_else(|| name.into()))
}

/// After an error, the conversation is as it was.
struct Chat<'a> {
    args: &'a Args,
    generator: Generator,
    format: ChatFormat,
    request: ChatRequest,
    system: Option<Message>,
    /// The files that go before the next turn.
    attached: String,
}

impl Chat<'_> {
    /// How many of the next turns are the results of the model's calls.
    fn awaited_results(&self) -> usize {
        let mut latest = self.request.messages.iter().rev();
        let given = latest.clone().take_while(|message| message.role == "tool").count();
        let calls =
            latest.nth(given).and_then(|message| message.fields.get("tool_calls")?.as_array());
        calls.map_or(0, Vec::len).saturating_sub(given)
    }

    fn start_from(&mut self, messages: Vec<Message>) {
        self.request.messages = messages;
        self.attached.clear();
    }

    fn take_turn(&mut self, text: String) -> Result<()> {
        let role = if self.awaited_results() > 0 { "tool" } else { "user" };
        self.request.messages.push(Message::new(role, self.attached.clone() + &text));
        if self.awaited_results() == 0 {
            self.answer().inspect_err(|_| drop(self.request.messages.pop()))?;
        }
        self.attached.clear();
        Ok(())
    }

    fn answer_again(&mut self) -> Result<()> {
        let last = self.request.messages.pop_if(|message| message.role == "assistant");
        let is_asked = self.request.messages.last().is_some_and(|it| it.role != "system");
        let outcome =
            is_asked.then(|| self.answer()).context("there is no turn to answer yet").flatten();
        outcome.inspect_err(|_| self.request.messages.extend(last))
    }

    /// An answer that is stopped stays as far as it has come.
    fn answer(&mut self) -> Result<()> {
        let (stop, max_tokens) = (self.args.answer.stop_strings(), self.args.sampling.n_predict.0);
        let mut answer =
            self.format.answer(&mut self.generator, &self.request, &stop, max_tokens)?;
        let reply = streaming::answer(&mut answer)?;
        let summary = answer.generation().summary();
        if summary.stop.is_none() {
            note!("Stopped.");
        }
        self.request.messages.push(reply.into_message());
        start_up::log_summary(summary, self.generator.session());
        Ok(())
    }

    fn attach(&mut self, path: PathBuf) -> Result<()> {
        let text = kvern::read_text_file(&path)?;
        note!("The text of {} goes before your next turn.", path.display());
        self.attached.extend([text.trim_end_matches(['\r', '\n']), "\n\n"]);
        Ok(())
    }

    fn save(&self, path: PathBuf) -> Result<()> {
        transcript::save(&path, &self.request.messages)?;
        note!("Saved {} messages.", self.request.messages.len());
        Ok(())
    }

    fn load(&mut self, path: PathBuf) -> Result<()> {
        self.start_from(transcript::load(&path)?);
        note!("Loaded {} messages.", self.request.messages.len());
        Ok(())
    }
}
