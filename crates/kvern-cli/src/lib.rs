//! The `kvern` command. It reads flags and prints results; the `kvern` library does the work.
//!
//! This is a library only so that the fuzz target can reach [`parse`]. It has no stable interface.

#![doc(hidden)]

mod command_line;
mod commands;
mod flags;
mod hub;
mod log;
mod output;
mod spelling;
mod start_up;
mod streaming;

use std::process::ExitCode;

use anyhow::Result;

use crate::command_line::{Cli, Command};
pub use crate::command_line::{Parsed, parse};
use crate::commands::{
    bench, chat, completions, devices, ops, perplexity, plan, report, retrieval, run, serve,
    tokenize,
};
use crate::output::note;

/// Does what the process's arguments ask for.
pub fn main() -> ExitCode {
    let (outcome, failure) = match parse(std::env::args_os()) {
        Ok(Parsed::Command(cli)) => (execute(*cli), ExitCode::FAILURE),
        Ok(Parsed::Help(text)) => (output::print(&text), ExitCode::FAILURE),
        Err(error) => (Err(error), ExitCode::from(2)),
    };
    outcome.map_or_else(
        |error| {
            note!("{}", error_line(&error));
            failure
        },
        |()| ExitCode::SUCCESS,
    )
}

fn execute(cli: Cli) -> Result<()> {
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
