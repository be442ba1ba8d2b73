//! What the routes share, and their way to the engine's thread.

use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use axum::http::StatusCode;
use kvern::{ChatTemplate, Request, Tokenizer};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use crate::ServerOptions;
use crate::error::{ApiError, Result};
use crate::grammar::Compiler;
use crate::worker::{Command, SlotAction, SlotOutcome, SlotTask, Status, Update};

pub struct App {
    pub options: ServerOptions,
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub model_path: String,
    pub model_meta: Value,
    pub started: u64,
    pub vocab_size: usize,
    pub end_tokens: Vec<u32>,
    pub context: usize,
    pub slots: usize,
    pub is_loopback: bool,
    /// Built by the first request that needs it: it holds a trie of the vocabulary.
    pub compiler: OnceLock<Result<Compiler, String>>,
    pub commands: Sender<Command>,
    pub status: watch::Receiver<Status>,
    /// One for each request that may be running, waiting or still being read by its client.
    pub places: Arc<Semaphore>,
}

/// Requests that the engine has taken. Dropping this cancels them.
pub struct Job {
    updates: mpsc::UnboundedReceiver<(usize, Update)>,
    pub unfinished: usize,
    _places: OwnedSemaphorePermit,
}

impl Job {
    pub async fn next(&mut self) -> (usize, Update) {
        let update = self.updates.recv().await.unwrap_or_else(|| (0, Update::Failed(gone())));
        self.unfinished -= usize::from(matches!(update.1, Update::Done(_)));
        update
    }
}

impl App {
    pub fn name(&self) -> &str {
        self.options.alias.as_deref().unwrap_or(&self.model_path)
    }

    pub fn capacity(&self) -> usize {
        self.slots.saturating_add(self.options.max_queue)
    }

    pub async fn generate(&self, requests: Vec<Request>) -> Result<Job> {
        let ((updates, receiver), (verdict, answer)) =
            (mpsc::unbounded_channel(), oneshot::channel());
        let unfinished = requests.len();
        let job = Job { updates: receiver, unfinished, _places: self.reserve(unfinished)? };
        self.commands.send(Command::Generate { requests, updates, verdict }).map_err(|_| gone())?;
        answer.await.map_err(|_| gone())?.map(|()| job)
    }

    pub async fn act_on_slot(&self, slot: usize, action: SlotAction) -> Result<SlotOutcome> {
        let (_place, (verdict, answer)) = (self.reserve(1)?, oneshot::channel());
        self.commands
            .send(Command::Slot(SlotTask { slot, action, verdict }))
            .map_err(|_| gone())?;
        answer.await.map_err(|_| gone())?
    }

    fn reserve(&self, count: usize) -> Result<OwnedSemaphorePermit> {
        let count = count.try_into().unwrap_or(u32::MAX);
        Arc::clone(&self.places).try_acquire_many_owned(count).map_err(|_| {
            let (slots, queue) = (self.slots, self.options.max_queue);
            let message = format!(
                "the queue is full (-np {slots}, --max-queue {queue}): try again when a request \
                 has ended"
            );
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })
    }
}

fn gone() -> ApiError {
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
