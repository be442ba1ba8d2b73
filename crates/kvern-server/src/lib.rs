//! Serves a [`kvern::Engine`] over HTTP, with llama-server's and OpenAI's routes and a chat page.
//!
//! One thread owns the engine, one moves bytes, and a few read requests. `docs/server.md`
//! describes the routes.
//!
//! ```no_run
//! use kvern::{Device, DeviceChoice, Engine, ModelFiles};
//! use kvern_server::{Server, ServerOptions};
//!
//! let listener = std::net::TcpListener::bind("127.0.0.1:8080")?;
//! let files = ModelFiles::open("model.gguf")?;
//! let (model, tokenizer) = (files.model()?, files.tokenizer()?);
//! let device = Device::open(&DeviceChoice::Auto, None)?;
//! let engine =
//!     Engine::new(&model, tokenizer.clone(), &device, &Default::default(), &Default::default())?;
//! Server::new(listener, engine, &files, &model, tokenizer, ServerOptions::default())?.run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod access;
mod app;
mod body;
mod chat;
mod error;
mod field;
mod grammar;
mod listen;
mod prompt;
mod report;
mod respond;
mod routes;
mod settings;
mod worker;

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use kvern::{Engine, Model, ModelFiles, SamplerOptions, Tokenizer};
use serde_json::{Map, Value, json};
use tokio::runtime::{self, Runtime};
use tokio::sync::{Semaphore, watch};

use crate::app::App;
use crate::listen::Signals;
use crate::worker::Worker;

/// Who may use a server, and what its requests get unless they say otherwise.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// The model's name in responses. Without one it is the model's path.
    pub alias: Option<String>,
    /// If there are any, only `/health` and the page answer a request that has none of them.
    pub api_keys: Vec<String>,
    /// The other origins whose pages may call the server. `*` is all of them.
    pub cors_origins: Vec<String>,
    /// The domain names to answer to on a loopback address, as a proxy may pass them on.
    pub hosts: Vec<String>,
    /// The folder that slots are saved in. Without one they cannot be.
    pub slot_folder: Option<PathBuf>,
    /// How many requests may wait for a slot. Any more get a 503.
    pub max_queue: usize,
    /// Whether `/` serves the chat page.
    pub page: bool,
    /// The default sampling.
    pub sampler: SamplerOptions,
    /// The default limit on the tokens that a request generates.
    pub max_tokens: Option<usize>,
    /// Whether by default a reply's thinking goes to `reasoning_content`, or stays in `content`.
    pub separate_reasoning: bool,
    /// The defaults of `chat_template_kwargs`.
    pub template_variables: Map<String, Value>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            alias: None,
            api_keys: Vec::new(),
            cors_origins: Vec::new(),
            hosts: Vec::new(),
            slot_folder: None,
            max_queue: 256,
            page: true,
            sampler: SamplerOptions::default(),
            max_tokens: None,
            separate_reasoning: true,
            template_variables: Map::new(),
        }
    }
}

/// A server that is ready to [run](Self::run).
pub struct Server {
    listener: tokio::net::TcpListener,
    signals: Signals,
    runtime: Runtime,
    app: Arc<App>,
    worker: JoinHandle<()>,
}

impl Server {
    /// Takes over the process's SIGINT and SIGTERM. `model` and `tokenizer` are the engine's, and
    /// come from `files`.
    pub fn new(
        listener: TcpListener,
        engine: Engine,
        files: &ModelFiles,
        model: &Model,
        tokenizer: Tokenizer,
        options: ServerOptions,
    ) -> io::Result<Self> {
        let template = files.chat_template().unwrap_or_else(|error| {
            tracing::warn!("the chat routes are off: {error}");
            None
        });
        // Compiling a schema recurses as deep as the schema goes.
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(8)
            .thread_stack_size(STACK_BYTES)
            .build()?;
        listener.set_nonblocking(true)?;
        let (listener, signals) = {
            let _inside = runtime.enter();
            (tokio::net::TcpListener::from_std(listener)?, Signals::new()?)
        };

        let (context, slots) = (engine.session().context(), engine.slots().len());
        let worker = Worker::new(engine);
        let ((commands, inbox), (board, status)) =
            (mpsc::channel(), watch::channel(worker.status()));
        let places = slots.saturating_add(options.max_queue).min(Semaphore::MAX_PERMITS);
        let ids = 0..model.vocab_size as u32;
        let app = Arc::new(App {
            options,
            end_tokens: ids.filter(|&id| tokenizer.is_end_of_generation(id)).collect(),
            tokenizer,
            template,
            model_path: files.path().display().to_string(),
            model_meta: json!({
                "n_vocab": model.vocab_size,
                "n_ctx": context,
                "n_ctx_train": model.trained_context,
                "n_embd": model.width,
                "n_params": model.parameters(),
                "size": model.weight_bytes(),
            }),
            started: app::unix_time(),
            vocab_size: model.vocab_size,
            context,
            slots,
            is_loopback: listener.local_addr()?.ip().to_canonical().is_loopback(),
            compiler: OnceLock::new(),
            commands,
            status,
            places: Arc::new(Semaphore::new(places)),
        });
        let thread = thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES);
        let worker = thread.spawn(move || worker.run(&inbox, &board))?;
        Ok(Self { listener, signals, runtime, app, worker })
    }

    /// Serves until SIGINT or SIGTERM, and returns once the requests that it has taken are
    /// answered. A second signal ends them with an error.
    pub fn run(self) -> io::Result<()> {
        let Self { listener, signals, runtime, app, worker } = self;
        let mut status = app.status.clone();
        let failure = async move { while status.changed().await.is_ok() {} };
        let outcome =
            runtime.block_on(listen::serve(listener, routes::router(app), signals, failure));
        // This drops the last senders of commands, which ends the engine's thread.
        drop(runtime);
        worker.join().map_err(|_| io::Error::other("the engine panicked"))?;
        outcome
    }
}

const STACK_BYTES: usize = 16 << 20;
