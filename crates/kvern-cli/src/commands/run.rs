//! `kvern run`: one prompt, and only its answer on standard output.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use kvern::{EncodeOptions, Generation, Generator, Message, Request, Summary};
use kvern_chat::{Compiler, Rules};

use crate::flags::{
    AnswerFlags, ChatFlags, DraftFlags, ModelFlags, PromptFlags, RopeFlags, SamplingFlags,
    SessionFlags,
};
use crate::output::note;
use crate::{start_up, streaming};

#[derive(clap::Args)]
pub struct Args {
    /// The prompt. What is piped in comes before it, or alone is the prompt.
    #[arg(value_name = "PROMPT", conflicts_with = "prompt")]
    argument: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt: PromptFlags,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system_prompt", "system_prompt_file"])]
    no_conversation: bool,
    /// A file that keeps the prompt's cache, so that a later run computes only what differs
    #[arg(long, value_name = "FILE")]
    prompt_cache: Option<PathBuf>,
    /// Keep the answer in that file too
    #[arg(long, requires = "prompt_cache", conflicts_with = "prompt_cache_ro")]
    prompt_cache_all: bool,
    /// Use that file, and leave it as it is
    #[arg(long, requires = "prompt_cache")]
    prompt_cache_ro: bool,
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
    let Some(text) = args.prompt.prompt_or_input(args.argument.clone())? else {
        bail!("no prompt was given: pass -p TEXT or -f FILE, pipe one in, or use `kvern chat`");
    };
    let system = args.prompt.system_prompt()?.map(|text| Message::new("system", text));
    let files = args.model.open_with(args.drafts.wanted())?;
    let (model, drafts) = args.drafts.load(&files, &args.model, &args.rope)?;
    let tokenizer = files.tokenizer()?;
    let format = if args.no_conversation { None } else { args.chat.format(&files, &tokenizer)? };
    let mut chat = args.chat.request(&args.answer)?;
    let prompt = if let Some(format) = &format {
        chat.messages = Vec::from_iter(system.into_iter().chain([Message::new("user", text)]));
        let tokens = format.prompt(&chat)?.tokens(usize::MAX);
        tokens.map_err(|cause| anyhow!("the prompt cannot be tokenized: {cause}"))?
    } else {
        ensure!(system.is_none(), "the model has no chat template: put -sys's text in the prompt");
        ensure!(
            chat.tools.is_empty(),
            "tools need a conversation: give --chat-template, and no -no-cnv"
        );
        tokenizer.encode(&text, EncodeOptions::default().add_special(true).parse_special(true))
    };
    ensure!(!prompt.is_empty(), "the prompt is empty: give the model some text to continue");

    let sampling = args.sampling.options(&files, &model, &tokenizer)?;
    let mut generator =
        start_up::generator(&model, &tokenizer, &args.session, drafts, sampling, &prompt)?;
    args.prompt.note_unread_input();
    if format.is_none() && !args.no_conversation {
        note!("note: the model has no chat template, so it continues the prompt as it is");
    }
    if let Some(path) = &args.prompt_cache {
        restore(&mut generator, path, args.prompt_cache_ro)?;
    }
    let (stop, max_tokens) = (args.answer.stop_strings(), args.sampling.n_predict.0);
    let summary = if let Some(format) = &format {
        let mut answer = format.answer(&mut generator, &chat, &stop, max_tokens)?;
        args.before_text(answer.generation())?;
        streaming::answer(&mut answer)?;
        args.after_text(answer.generation())?
    } else {
        let mut request = Request::new(prompt);
        request.stop = stop;
        request.max_tokens = max_tokens;
        if let Some(grammar) = &chat.grammar {
            let guide = Compiler::new(&tokenizer).compile(&Rules::whole_text(grammar)?)?;
            request.constraint = Some(Box::new(guide));
        }
        let mut generation = generator.start(request)?;
        args.before_text(&mut generation)?;
        streaming::text(&mut generation)?;
        args.after_text(&mut generation)?
    };
    start_up::log_summary(summary, generator.session());
    Ok(())
}

impl Args {
    /// The cache is saved now, so that stopping the answer loses none of the prompt's work.
    fn before_text(&self, generation: &mut Generation<'_>) -> Result<()> {
        if let Some(path) = self.prompt_cache.as_ref().filter(|_| !self.prompt_cache_ro) {
            generation.save(path)?;
        }
        if io::stderr().is_terminal() {
            note!("");
        }
        Ok(())
    }

    fn after_text(&self, generation: &mut Generation<'_>) -> Result<Summary> {
        if let Some(path) = self.prompt_cache.as_ref().filter(|_| self.prompt_cache_all) {
            generation.save(path)?;
        }
        Ok(generation.summary())
    }
}

/// A file that is missing or empty is yet to be written. Any other that cannot be used is an error,
/// since going on would replace it.
fn restore(generator: &mut Generator, path: &Path, is_read_only: bool) -> Result<()> {
    let is_new = match path.metadata() {
        Ok(metadata) => metadata.is_file() && metadata.len() == 0,
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    if is_new && !is_read_only {
        // Finds a folder that cannot be written now, and not after a long prompt.
        generator.save(path)?;
    } else {
        note!("prompt cache: {} tokens restored", generator.restore(path)?.tokens);
    }
    Ok(())
}
