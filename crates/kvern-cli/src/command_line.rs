//! The commands, and how arguments become one of them.

use std::ffi::OsString;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{
    bench, chat, completions, ops, perplexity, plan, report, retrieval, run, serve, tokenize,
};
use crate::llama_flags::{self, Translated};

/// Runs language models on this machine, from a compressed KV cache.
#[derive(Parser)]
#[command(name = "kvern", version, next_line_help = true, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Log what the backends do
    #[arg(short, long, global = true, display_order = 900)]
    pub(crate) verbose: bool,
    /// What to say of the flags that were left out.
    #[arg(skip)]
    pub(crate) notes: Vec<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Answer one prompt
    Run(run::Args),
    /// Hold a conversation
    Chat(chat::Args),
    /// Serve a model over HTTP, as llama-server does
    Serve(serve::Args),
    /// Measure prefill and decode speed, as llama-bench does
    Bench(bench::Args),
    /// Measure how well a model predicts a text, and what a cache type costs
    Perplexity(perplexity::Args),
    /// Check that a model finds facts far back in its context, under a cache type
    Retrieval(retrieval::Args),
    /// Print the tokens of a text
    Tokenize(tokenize::Args),
    /// List the devices that --device takes
    Devices,
    /// Work out the memory that a model and its cache will take
    Plan(plan::Args),
    /// Test, time and list a device's kernels
    #[command(subcommand)]
    Ops(ops::Command),
    /// Print a device, whether its kernels are right, and their speed, for a bug report
    Report(report::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

/// What a command line asks for.
pub enum Parsed {
    /// A command to run.
    Command(Box<Cli>),
    /// Help or the version, to print.
    Help(String),
}

/// Reads a command line, from the program's name on. Nothing is opened, printed or run.
pub fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Parsed> {
    parse_in(arguments, &|_| None)
}

/// The same, with the variables of an environment.
pub fn parse_in(
    arguments: impl IntoIterator<Item = OsString>,
    environment: &dyn Fn(&str) -> Option<OsString>,
) -> Result<Parsed> {
    let mut command = Cli::command();
    command.build();
    let Translated { arguments, notes } = llama_flags::translate(&command, arguments, environment)?;
    let error = match command.try_get_matches_from(arguments) {
        Ok(matches) => {
            return Ok(Parsed::Command(Cli { notes, ..Cli::from_arg_matches(&matches)? }.into()));
        }
        Err(error) => error,
    };
    let text = error.render().to_string();
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return Ok(Parsed::Help(llama_flags::annotate(&text)));
    }
    // clap writes paragraphs: the cause, perhaps a tip, and then how to use the command.
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let wanted =
        paragraphs.filter(|text| !text.starts_with("Usage") && !text.starts_with("For more"));
    let one_line = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    anyhow::bail!("{}; see --help", wanted.map(one_line).collect::<Vec<_>>().join("; "))
}
