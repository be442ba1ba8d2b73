//! `kvern chat`: a turn for each line of standard input.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, anyhow, bail};
use kvern::{Chat, Message};

use super::run::stream;
use crate::flags::{ModelFlags, PromptFlags, RopeFlags, SamplingFlags, SessionFlags};
use crate::output::note;
use crate::start_up;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt: PromptFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    rope: RopeFlags,
}

pub fn execute(args: &Args) -> Result<()> {
    let mut first_turn = args.prompt.prompt()?;
    let system = args.prompt.system_prompt()?.map(|text| Message::new("system", text));
    let files = args.model.open()?;
    let (model, tokenizer) = (args.rope.load(&files)?, files.tokenizer()?);
    let Some(template) = files.chat_template()? else {
        bail!("the model has no chat template: use an instruct model, or `kvern run -no-cnv`");
    };
    let generator = start_up::generator(&model, &tokenizer, &args.session, &args.sampling, &[])?;
    let mut chat = Chat::new(generator, template);
    (chat.messages, chat.max_tokens) = (Vec::from_iter(system.clone()), args.sampling.n_predict.0);

    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        note!("\nEnd a line with \\ to add another. /clear starts over; /exit or Ctrl-D leaves.");
    }
    while let Some(text) =
        first_turn.take().map_or_else(|| read_turn(is_interactive), |t| Ok(Some(t)))?
    {
        match text.trim() {
            "" => {}
            "/exit" => break,
            "/clear" => chat.messages = Vec::from_iter(system.clone()),
            _ => match answer(&mut chat, text) {
                // A person can still shorten the turn or start over; a script would go on blindly.
                Err(error) if is_interactive && is_too_long(&error) => {
                    note!("{error}: say less, /clear, or start again with a larger -c");
                }
                outcome => outcome?,
            },
        }
    }
    Ok(())
}

fn answer(chat: &mut Chat, text: String) -> Result<()> {
    let mut generation = chat.send(text)?;
    stream(&mut generation)?;
    start_up::log_summary(generation.summary(), chat.generator().session());
    Ok(())
}

fn is_too_long(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kvern::Error::ContextFull { .. }))
}

/// `None` at the end of the input.
fn read_turn(is_interactive: bool) -> Result<Option<String>> {
    if is_interactive {
        let _ = io::stderr().write_all(b"\n> ");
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
