//! `kvern serve`: llama-server's flags, and the start of the server.

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use kvern::{Engine, EngineOptions, ModelFiles, Pooling};
use kvern_server::{Server, ServerOptions};

use crate::flags::{
    ChatFlags, Count, DraftFlags, ModelFlags, RopeFlags, SamplingFlags, SessionFlags,
};
use crate::output::{mebibytes, note};
use crate::start_up;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    chat: ChatFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    drafts: DraftFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
struct ServerFlags {
    /// The address to listen on; 0.0.0.0 is all of them
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, value_name = "PORT", default_value = "8080")]
    port: u16,
    /// How many requests run at once; they share the -c tokens of the cache [default: 4]
    #[arg(long, value_name = "N")]
    parallel: Option<Count>,
    /// How many more may wait; the rest get a 503
    #[arg(long, value_name = "N", default_value_t = ServerOptions::default().max_queue)]
    max_queue: usize,
    /// The model's name in responses [default: its path]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// Answer only requests that have one of these keys [default: $LLAMA_API_KEY]
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    api_key: Vec<String>,
    /// A file with a key on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let pages from these origins call the server; * is any page, and localhost any on this machine
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// Answer to these domain names on a loopback address, as a proxy may pass them on
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// The folder in which slots are saved
    #[arg(long, value_name = "DIR")]
    slot_save_path: Option<PathBuf>,
    /// The RAM that keeps prompts which have left the cache; -1 is no limit [default: up to 8192 with a
    /// discrete GPU, or else 0]
    #[arg(long, value_name = "MIB")]
    cache_ram: Option<Count>,
    /// A folder that keeps prompts for later runs too. Its files reveal them.
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that those files take
    #[arg(long, value_name = "MIB", requires = "cache_dir")]
    #[arg(default_value_t = EngineOptions::default().cache_dir_bytes >> 20)]
    cache_dir_size: u64,
    /// Answer /v1/embeddings and /embedding too
    #[arg(long, alias = "embedding")]
    embeddings: bool,
    /// Which tokens make an embedding [default: the model's own, or last]
    #[arg(long, value_name = "TYPE")]
    pooling: Option<PoolingType>,
    /// Answer /v1/rerank, with a model such as Qwen3-Reranker
    #[arg(long, alias = "reranking")]
    rerank: bool,
    /// Do not list the slots at /slots
    #[arg(long, overrides_with = "slots")]
    no_slots: bool,
    #[arg(long, hide = true, overrides_with = "no_slots")]
    slots: bool,
    /// Serve no chat page
    #[arg(long, alias = "no-ui")]
    no_webui: bool,
    /// Listen as soon as the model is loaded; on a GPU the first requests are then slower
    #[arg(long, overrides_with = "warmup")]
    no_warmup: bool,
    #[arg(long, hide = true, overrides_with = "no_warmup")]
    warmup: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PoolingType {
    None,
    Mean,
    Cls,
    Last,
    Rank,
}

/// How many tokens of a step give hidden states, where every token's is wanted.
const POOLED_STEP_TOKENS: usize = 256;

pub fn execute(args: &Args, verbose: bool) -> Result<()> {
    let flags = &args.server;
    let mut options = flags.options()?;
    options.verbose = verbose;
    options.chat_template = args.chat.template()?;
    options.template_variables = args.chat.variables();
    options.thinking = args.chat.thinking();
    options.thinking_budget = args.chat.reasoning_budget.0;
    options.separate_reasoning = args.chat.separates_reasoning().unwrap_or(true);
    let files = args.model.open_with(args.drafts.wanted())?;
    options.pooling = flags.pooling(&files)?;
    let (model, drafts) = args.drafts.load(&files, &args.model, &args.rope)?;
    let tokenizer = files.tokenizer()?;
    options.sampler = args.sampling.options(&files, &model, &tokenizer)?;
    options.max_tokens = args.sampling.n_predict.0;
    options.alias = flags.alias.clone().or_else(|| args.model.repository());

    // Loading can take long, so a port that is taken is found first.
    let host = flags.host.trim_matches(['[', ']']);
    let port = flags.port;
    let listener = TcpListener::bind((host, port)).map_err(|error| {
        anyhow!("cannot listen on {host} port {port}: {error}; try another --host or --port")
    })?;
    let address = listener.local_addr()?;

    let mut engine_options = EngineOptions::default();
    engine_options.slots = flags.parallel.and_then(|count| count.0).unwrap_or(engine_options.slots);
    engine_options.pool_tokens = Count(args.session.ctx_size).positive();
    let bytes = |count: u64| count.saturating_mul(1 << 20);
    engine_options.cache_ram_bytes =
        flags.cache_ram.map(|count| count.0.map_or(u64::MAX, |it| bytes(it as u64)));
    engine_options.cache_dir.clone_from(&flags.cache_dir);
    engine_options.cache_dir_bytes = bytes(flags.cache_dir_size);
    let mut session_options = args.session.options(&model, model.trained_context);
    session_options.context = None;
    session_options.drafts = drafts;
    if matches!(options.pooling, Some(Pooling::None | Pooling::Mean | Pooling::First)) {
        session_options.step_outputs = POOLED_STEP_TOKENS;
    }
    let device = args.session.device()?;
    let load = {
        let model = model.clone();
        let tokenizer = tokenizer.clone();
        move || {
            let engine =
                Engine::new(&model, tokenizer, &device, &session_options, &engine_options)?;
            start_up::log_session(&model, &device, &session_options, engine.session());
            let pool_tokens = engine.usage().pool_tokens;
            note!("slots: {}, sharing a pool of {pool_tokens} tokens", engine_options.slots);
            if let Some(folder) = &engine_options.cache_dir {
                let size = mebibytes(engine_options.cache_dir_bytes);
                note!("prompts: kept in {}, within {size}", folder.display());
            }
            Ok(engine)
        }
    };
    if options.api_keys.is_empty() && !address.ip().is_loopback() {
        note!("note: without --api-key, anyone who can reach {address} can use the server");
    }

    let mut server = Server::loading(listener, load, &files, &model, tokenizer, options)?;
    if !server.wait_until_ready().map_err(engine_error)? {
        exit_at_once();
    }
    note!("listening on http://{address}");
    Ok(server.run()?)
}

/// Unwraps the engine's own error, for which `error_line` has advice.
fn engine_error(error: io::Error) -> anyhow::Error {
    error.downcast::<kvern::Error>().map_or_else(Into::into, Into::into)
}

/// Ends the process while the engine's thread is still inside a GPU's driver. An ordinary exit runs
/// the driver's exit handlers, which may wait for that thread or free what it is using.
fn exit_at_once() -> ! {
    #[cfg(unix)]
    // SAFETY: `_exit` takes no pointer and runs no code of this process. Nothing is left to flush,
    // since the server has written no file yet and standard error is not buffered.
    unsafe {
        libc::_exit(0)
    }
    #[cfg(not(unix))]
    std::process::exit(0)
}

impl ServerFlags {
    fn options(&self) -> Result<ServerOptions> {
        if let Some(folder) = &self.slot_save_path {
            ensure!(folder.is_dir(), "--slot-save-path {} is not a folder", folder.display());
        }
        let mut options = ServerOptions::default();
        options.api_keys = self.api_keys()?;
        options.cors_origins =
            self.cors_origins.iter().map(|origin| origin.trim().into()).collect();
        options.hosts.clone_from(&self.allow_host);
        options.slot_folder.clone_from(&self.slot_save_path);
        options.max_queue = self.max_queue;
        options.page = !self.no_webui;
        options.warm_up = !self.no_warmup;
        options.lists_slots = !self.no_slots;
        Ok(options)
    }

    /// `None` if the server gives no embeddings and does not rerank.
    fn pooling(&self, files: &ModelFiles) -> Result<Option<Pooling>> {
        Ok(Some(match self.pooling {
            _ if self.rerank => Pooling::Rank,
            Some(PoolingType::None) => Pooling::None,
            Some(PoolingType::Mean) => Pooling::Mean,
            Some(PoolingType::Cls) => Pooling::First,
            Some(PoolingType::Last) => Pooling::Last,
            Some(PoolingType::Rank) => Pooling::Rank,
            None if self.embeddings => files.pooling()?.unwrap_or(Pooling::Last),
            None => return Ok(None),
        }))
    }

    /// An empty key is most likely a variable that was not set, and must not open the server.
    fn api_keys(&self) -> Result<Vec<String>> {
        let mut keys = self.api_key.clone();
        if let Some(path) = &self.api_key_file {
            let text = kvern::read_text_file(path)?;
            let lines = text.lines().map(str::trim);
            keys.extend(
                lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(Into::into),
            );
            ensure!(
                keys.len() > self.api_key.len(),
                "--api-key-file {} has no key",
                path.display()
            );
        }
        if let Some(list) = std::env::var_os("LLAMA_API_KEY").filter(|_| keys.is_empty()) {
            keys.extend(list.to_string_lossy().split(',').map(Into::into));
        }
        let keys: Vec<String> = keys.iter().map(|key| key.trim().into()).collect();
        ensure!(!keys.contains(&String::new()), "a key of --api-key or LLAMA_API_KEY is empty");
        Ok(keys)
    }
}
