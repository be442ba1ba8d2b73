//! The `kvern` command. It reads flags and prints results; the `kvern` library does the work.

mod commands;
mod flags;
mod hub;
mod output;
mod spelling;
mod start_up;

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

use crate::commands::{
    bench, chat, completions, devices, ops, perplexity, plan, run, serve, tokenize,
};
use crate::output::note;

/// Runs language models on this machine, from a compressed KV cache.
#[derive(Parser)]
#[command(name = "kvern", version, next_line_help = true, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what the backends do
    #[arg(short, long, global = true, display_order = 900)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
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
    /// Print the tokens of a text
    Tokenize(tokenize::Args),
    /// List the devices that --device takes
    Devices,
    /// Work out the memory that a model and its cache will take
    Plan(plan::Args),
    /// Test, time and list a device's kernels
    #[command(subcommand)]
    Ops(ops::Command),
    /// Print a shell's completion script
    Completions(completions::Args),
}

fn main() -> ExitCode {
    skip_mesa_device_selection();
    let (outcome, failure) = match parse() {
        Ok(cli) => (cli.map_or(Ok(()), execute), ExitCode::FAILURE),
        Err(error) => (Err(error), ExitCode::from(2)),
    };
    outcome.map_or_else(
        |error| {
            report(&error);
            failure
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Mesa's Vulkan layer for choosing a display's GPU prints lines that start with "error:" when there
/// is no desktop, as on servers and in containers. kvern ranks the adapters itself.
fn skip_mesa_device_selection() {
    let reasons_to_keep =
        ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME", "NODEVICE_SELECT"];
    if cfg!(target_os = "linux") && reasons_to_keep.iter().all(|name| env::var_os(name).is_none()) {
        // SAFETY: `main` calls this first, while the process has no other thread.
        unsafe { env::set_var("NODEVICE_SELECT", "1") };
    }
}

/// `None` once help or the version has been printed.
fn parse() -> Result<Option<Cli>> {
    let mut command = Cli::command();
    command.build();
    let arguments = spelling::translate(&command, env::args_os())?;
    let error = match command.try_get_matches_from(arguments) {
        Ok(matches) => return Ok(Some(Cli::from_arg_matches(&matches)?)),
        Err(error) => error,
    };
    let text = error.render().to_string();
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return output::print(&spelling::annotate(&text)).map(|()| None);
    }
    // clap writes paragraphs: the cause, perhaps a tip, and then how to use the command.
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let wanted =
        paragraphs.filter(|text| !text.starts_with("Usage") && !text.starts_with("For more"));
    let one_line = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    anyhow::bail!("{}; see --help", wanted.map(one_line).collect::<Vec<_>>().join("; "))
}

fn execute(cli: Cli) -> Result<()> {
    tracing_subscriber::fmt()
        .with_max_level(if cli.verbose { LevelFilter::DEBUG } else { LevelFilter::WARN })
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_target(false)
        .without_time()
        .init();
    match cli.command {
        Command::Run(args) => run::execute(&args),
        Command::Chat(args) => chat::execute(&args),
        Command::Serve(args) => serve::execute(&args),
        Command::Bench(args) => bench::execute(&args),
        Command::Perplexity(args) => perplexity::execute(&args),
        Command::Tokenize(args) => tokenize::execute(&args),
        Command::Devices => devices::execute(),
        Command::Plan(args) => plan::execute(&args),
        Command::Ops(command) => ops::execute(&command),
        Command::Completions(args) => completions::execute(&args),
    }
}

/// Prints an error as one line, with the flags that would help, which the library cannot know.
fn report(error: &anyhow::Error) {
    use kvern::ops::Error::{Device, OutOfMemory};
    let advice = match error.downcast_ref() {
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
    note!("error: {}{advice}", error.to_string().replace(char::is_control, " "));
}

fn remedies(shortage: &kvern::Shortage) -> String {
    let flags = [
        shortage.context.map(|tokens| format!("-c {tokens}")),
        shortage.cache_type.map(|ty| format!("-ctk {ty} -ctv {ty}")),
        Some(format!("-ngl {}", shortage.gpu_layers)),
    ];
    format!(
        "; it would fit with {}",
        Vec::from_iter(flags.into_iter().flatten()).join(", or with ")
    )
}
