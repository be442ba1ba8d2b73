//! What the routes share.

use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use kvern::{ChatTemplate, Engine, Model, ModelFiles, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::body::Bodies;
use crate::error::{ApiError, Result};
use crate::grammar::Compiler;
use crate::memory::Memory;
use crate::options::ServerOptions;
use crate::worker::{Command, SharedStatus};

/// The router's state, which is there before the engine is.
pub struct Frontend {
    pub options: ServerOptions,
    pub is_loopback: bool,
    /// Set once the engine has loaded and warmed up.
    pub app: OnceLock<Arc<App>>,
}

/// Extracts the app, or answers 503 as llama-server does while it loads.
pub struct Ready(pub Arc<App>);

impl FromRequestParts<Arc<Frontend>> for Ready {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, frontend: &Arc<Frontend>) -> Result<Self> {
        let app = frontend.app.get().ok_or_else(|| ApiError::unavailable("Loading model"))?;
        Ok(Self(Arc::clone(app)))
    }
}

/// What the routes need of the model's files.
pub struct ServedModel {
    pub path: String,
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub vocab_size: usize,
    pub end_tokens: Vec<u32>,
    pub compiler: Arc<Compiler>,
    /// The sizes that `/v1/models` gives.
    pub meta: Value,
}

impl ServedModel {
    pub fn new(files: &ModelFiles, model: &Model, tokenizer: Tokenizer) -> Self {
        let template = files.chat_template().unwrap_or_else(|error| {
            tracing::warn!("the chat routes are off: {error}");
            None
        });
        let vocab_size = model.vocab_size;
        let end_tokens: Vec<_> =
            (0..vocab_size as u32).filter(|&id| tokenizer.is_end_of_generation(id)).collect();
        Self {
            path: files.path().display().to_string(),
            compiler: Arc::new(Compiler::new(tokenizer.clone(), vocab_size, end_tokens.clone())),
            tokenizer,
            template,
            vocab_size,
            end_tokens,
            meta: json!({
                "n_vocab": vocab_size,
                "n_ctx_train": model.trained_context,
                "n_embd": model.width,
                "n_params": model.parameters(),
                "size": model.weight_bytes(),
            }),
        }
    }
}

pub struct App {
    pub options: ServerOptions,
    pub model: ServedModel,
    pub started: u64,
    pub context: usize,
    pub slots: usize,
    pub status: SharedStatus,
    pub bodies: Bodies,
    pub memory: Memory,
    commands: Sender<Command>,
    /// One for each request that may be running, waiting or still being read by its client.
    places: Arc<Semaphore>,
}

impl App {
    pub fn new(
        options: ServerOptions,
        mut model: ServedModel,
        engine: &Engine,
        commands: Sender<Command>,
        status: SharedStatus,
    ) -> Self {
        let context = engine.session().context();
        let slots = engine.slots().len();
        let places = slots.saturating_add(options.max_queue).min(Semaphore::MAX_PERMITS);
        model.meta["n_ctx"] = context.into();
        Self {
            options,
            model,
            started: unix_time(),
            context,
            slots,
            status,
            bodies: Bodies::new(),
            memory: Memory::new(),
            commands,
            places: Arc::new(Semaphore::new(places)),
        }
    }

    pub fn name(&self) -> &str {
        self.options.alias.as_deref().unwrap_or(&self.model.path)
    }

    /// How many requests the slots and the queue hold.
    pub fn capacity(&self) -> usize {
        self.slots.saturating_add(self.options.max_queue)
    }

    /// Takes places in the slots or the queue.
    pub fn reserve(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        let count = count.try_into().unwrap_or(u32::MAX);
        Arc::clone(&self.places).try_acquire_many_owned(count).map_err(|_| {
            ApiError::unavailable(format!(
                "the queue is full (-np {}, --max-queue {}): try again when a request has ended",
                self.slots, self.options.max_queue
            ))
        })
    }

    /// Sends a command to the engine's thread, and waits for its reply.
    pub async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<Result<T>>) -> Command,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(command(reply)).map_err(|_| engine_stopped())?;
        answer.await.map_err(|_| engine_stopped())?
    }
}

pub fn engine_stopped() -> ApiError {
    ApiError::internal("the engine has stopped: see the server's log")
}

/// 32 hexadecimal digits. The standard library keys its hashes from the system's random source.
pub fn random_id() -> String {
    let state = RandomState::new();
    format!("{:016x}{:016x}", state.hash_one(0), state.hash_one(1))
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
