//! `kvern run`: one prompt, and only its answer on standard output.

use std::io::{self, IsTerminal};

use anyhow::{Result, bail, ensure};
use kvern::{EncodeOptions, Generation, Message};

use crate::flags::{ModelFlags, PromptFlags, SamplingFlags, SessionFlags};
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
    /// llama.cpp's names for what `run` always does.
    #[arg(long, alias = "no-display-prompt", hide = true)]
    single_turn: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    session: SessionFlags,
}

pub fn execute(args: &Args) -> Result<()> {
    let Some(text) = args.prompt.prompt()? else {
        bail!("no prompt was given: pass -p TEXT or -f FILE, or use `kvern chat`");
    };
    let system = args.prompt.system_prompt()?.map(|text| Message::new("system", text));
    let files = args.model.open()?;
    let (model, tokenizer) = (files.model()?, files.tokenizer()?);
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
    let mut generation = match template {
        Some(_) => generator.reply(&prompt, args.sampling.n_predict.0)?,
        None => generator.complete(&prompt, args.sampling.n_predict.0)?,
    };
    if io::stderr().is_terminal() {
        note!("");
    }
    stream(&mut generation)?;
    start_up::log_summary(generation.summary(), generator.session());
    Ok(())
}

/// Prints a text as it comes, ends its last line, and returns it.
pub fn stream(generation: &mut Generation<'_>) -> Result<String> {
    let mut whole = String::new();
    while let Some(text) = generation.next_text()? {
        print(text)?;
        whole.push_str(text);
    }
    if !whole.ends_with('\n') {
        print("\n")?;
    }
    Ok(whole)
}
