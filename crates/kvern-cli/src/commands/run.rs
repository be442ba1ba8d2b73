//! `kvern run`: one prompt, and only its answer on standard output.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use kvern::{EncodeOptions, Generation, Generator, Message};

use crate::flags::{ModelFlags, PromptFlags, RopeFlags, SamplingFlags, SessionFlags};
use crate::output::{note, print};
use crate::start_up;

#[derive(clap::Args)]
pub struct Args {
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
    /// llama.cpp's names for what `run` always does.
    #[arg(long, alias = "no-display-prompt", hide = true)]
    single_turn: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    rope: RopeFlags,
}

pub fn execute(args: &Args) -> Result<()> {
    let Some(text) = args.prompt.prompt()? else {
        bail!("no prompt was given: pass -p TEXT or -f FILE, or use `kvern chat`");
    };
    let system = args.prompt.system_prompt()?.map(|text| Message::new("system", text));
    let files = args.model.open()?;
    let (model, tokenizer) = (args.rope.load(&files)?, files.tokenizer()?);
    let template = if args.no_conversation { None } else { files.chat_template()? };
    let prompt = if let Some(template) = &template {
        let messages = Vec::from_iter(system.into_iter().chain([Message::new("user", text)]));
        template.encode(&tokenizer, &messages, true)?
    } else {
        ensure!(system.is_none(), "the model has no chat template: put -sys's text in the prompt");
        tokenizer.encode(&text, EncodeOptions::default().add_special(true).parse_special(true))
    };
    ensure!(!prompt.is_empty(), "the prompt is empty: give the model some text to continue");

    let mut generator =
        start_up::generator(&model, &tokenizer, &args.session, &args.sampling, &prompt)?;
    if template.is_none() && !args.no_conversation {
        note!("note: the model has no chat template, so it continues the prompt as it is");
    }
    if let Some(path) = &args.prompt_cache {
        restore(&mut generator, path, args.prompt_cache_ro)?;
    }
    let mut generation = match template {
        Some(_) => generator.reply(&prompt, args.sampling.n_predict.0)?,
        None => generator.complete(&prompt, args.sampling.n_predict.0)?,
    };
    // Before the answer, so that stopping that loses none of the prompt's work.
    let written = args.prompt_cache.as_ref().filter(|_| !args.prompt_cache_ro);
    if let Some(path) = written {
        generation.save(path)?;
    }
    if io::stderr().is_terminal() {
        note!("");
    }
    stream(&mut generation)?;
    if let Some(path) = written.filter(|_| args.prompt_cache_all) {
        generation.save(path)?;
    }
    start_up::log_summary(generation.summary(), generator.session());
    Ok(())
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

/// Prints a text as it comes, and ends its last line.
pub fn stream(generation: &mut Generation<'_>) -> Result<()> {
    let mut last = None;
    while let Some(text) = generation.next_text()? {
        print(text)?;
        last = text.chars().last().or(last);
    }
    if last == Some('\n') { Ok(()) } else { print("\n") }
}
