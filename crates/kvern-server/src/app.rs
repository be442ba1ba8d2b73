//! What the routes share.

use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use kvern::{Engine, Model, ModelFiles, Pooling, Reranker, Tokenizer};
use kvern_chat::{ChatFormat, Compiler};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::body::Bodies;
use crate::error::{ApiError, Result};
use crate::grammar::Compilers;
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
    /// Or why the model's own template cannot be used.
    pub format: Result<ChatFormat, String>,
    pub reranker: Option<Reranker>,
    pub width: usize,
    trained_context: usize,
    pub vocab_size: usize,
    pub end_tokens: Vec<u32>,
    pub compilers: Compilers,
    /// The sizes that `/v1/models` gives.
    pub meta: Value,
}

impl ServedModel {
    pub fn new(
        files: &ModelFiles,
        model: &Model,
        tokenizer: Tokenizer,
        options: &ServerOptions,
    ) -> kvern_chat::Result<Self> {
        let mut template = options.chat_template.as_deref();
        let reranks = options.pooling == Some(Pooling::Rank);
        let reranker = reranks.then(|| Reranker::new(files, model, &tokenizer, template.take()));
        let format = match template {
            Some(template) => Ok(ChatFormat::with_template(files, &tokenizer, template)?),
            None => ChatFormat::of(files, &tokenizer).map_err(|error| {
                tracing::warn!("the chat routes are off: {error}");
                error.to_string()
            }),
        };
        if template.is_none()
            && options.pooling.is_none()
            && matches!(files.chat_template(), Ok(None))
        {
            tracing::warn!(
                "the model has no chat template, so chats use ChatML: see --chat-template"
            );
        }
        let compiler =
            format.as_ref().map_or_else(|_| Compiler::new(&tokenizer), |it| it.compiler().clone());
        let vocab_size = model.vocab_size;
        let end_tokens: Vec<_> =
            (0..vocab_size as u32).filter(|&id| tokenizer.is_end_of_generation(id)).collect();
        Ok(Self {
            path: files.path().display().to_string(),
            compilers: Compilers::new(compiler),
            tokenizer,
            format,
            reranker: reranker.transpose()?,
            width: model.width,
            trained_context: model.trained_context,
            vocab_size,
            end_tokens,
            meta: json!({
                "n_vocab": vocab_size,
                "n_ctx_train": model.trained_context,
                "n_embd": model.width,
                "n_params": model.parameters(),
                "size": model.weight_bytes(),
            }),
        })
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

    /// The error for a prompt of so many tokens. Unless `is_exact`, counting stopped there.
    pub fn too_long(&self, tokens: usize, is_exact: bool) -> ApiError {
        let advice = match self.context < self.model.trained_context {
            true => "shorten it, or start the server with a larger -c",
            false => "shorten it, since that is the length that the model was trained for",
        };
        ApiError::too_long(tokens, is_exact, self.context, advice)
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
