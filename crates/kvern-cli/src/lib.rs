//! The `kvern` command. It reads flags and prints results; the `kvern` library does the work.
//!
//! This is a library only so that the fuzz target and the Python package can reach it. It has no stable interface.

#![doc(hidden)]

mod command_line;
mod commands;
mod flags;
mod hub;
mod interrupt;
mod llama_flags;
mod log;
mod output;
mod progress;
mod start_up;
mod streaming;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use crate::command_line::{Cli, Command, parse_in};
pub use crate::command_line::{Parsed, parse};
use crate::commands::{
    bench, chat, completions, devices, ops, perplexity, plan, report, retrieval, run, serve,
    tokenize,
};
use crate::output::{ClosedPipe, note};

/// Does what a command line asks for, and returns the process's status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let (outcome, failure) = match parse_in(arguments, &|name| std::env::var_os(name)) {
        Ok(Parsed::Command(cli)) => (execute(*cli), 1),
        Ok(Parsed::Help(text)) => (output::print(&text), 1),
        Err(error) => (Err(error), 2),
    };
    match outcome {
        Err(error) if !error.is::<ClosedPipe>() => {
            note!("{}", error_line(&error));
            failure
        }
        _ => 0,
    }
}

/// The path of the model that `-hf` would take.
pub fn download(repository: &str) -> Result<PathBuf> {
    let repository = repository.parse().map_err(anyhow::Error::msg)?;
    hub::fetch(&repository, hub::Wanted::ModelAndBlock, false)
}

fn execute(cli: Cli) -> Result<()> {
    cli.notes.iter().for_each(|line| note!("{line}"));
    let _log = log::start(cli.verbose, matches!(cli.command, Command::Serve(_)))?;
    match cli.command {
        Command::Retrieval(args) => retrieval::execute(&args),
        Command::Run(args) => run::execute(&args),
        Command::Chat(args) => chat::execute(&args),
        Command::Serve(args) => serve::execute(&args, cli.verbose),
        Command::Bench(args) => bench::execute(&args),
        Command::Perplexity(args) => perplexity::execute(&args),
        Command::Tokenize(args) => tokenize::execute(&args),
        Command::Devices => devices::execute(),
        Command::Plan(args) => plan::execute(&args),
        Command::Ops(command) => ops::execute(&command),
        Command::Report(args) => report::execute(&args),
        Command::Completions(args) => completions::execute(&args),
    }
}

/// An error as one line, with the flags that would help, which the library cannot know.
pub fn error_line(error: &anyhow::Error) -> String {
    use kvern::ops::Error::{Device, OutOfMemory};
    let advice = match engine_error(error) {
        Some(kvern::Error::DoesNotFit(shortage)) => &remedies(shortage),
        Some(kvern::Error::ContextFull { .. }) => "; raise -c, or shorten the text",
        Some(kvern::Error::Backend(OutOfMemory(_))) => {
            "; try a smaller -c, -ub or -ngl, or smaller cache types (see `kvern plan`)"
        }
        Some(kvern::Error::NonFiniteLogits | kvern::Error::Backend(Device(_))) => {
            "; try --device cpu, or check the device with `kvern ops test`"
        }
        _ => "",
    };
    format!("error: {}{advice}", error.to_string().replace(char::is_control, " "))
}

/// The engine's own error, which the chat layer may have wrapped.
fn engine_error(error: &anyhow::Error) -> Option<&kvern::Error> {
    match error.downcast_ref() {
        Some(kvern_chat::Error::Engine(inner)) => Some(inner),
        _ => error.downcast_ref(),
    }
}

fn remedies(shortage: &kvern::Shortage) -> String {
    let flags = [
        shortage.context.map(|tokens| format!("-c {tokens}")),
        shortage.fitting_slots.map(|slots| format!("-np {slots}")),
        shortage.cache_type.map(|ty| format!("-ctk {ty} -ctv {ty}")),
        Some(format!("-ngl {}", shortage.gpu_layers)),
    ];
    format!(
        "; it would fit with {}",
        Vec::from_iter(flags.into_iter().flatten()).join(", or with ")
    )
}
