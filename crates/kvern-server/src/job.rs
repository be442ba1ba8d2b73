//! The texts that one body asks for, on their way to the engine and back.

use std::sync::Arc;

use kvern::Request;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::app::{App, engine_stopped};
use crate::error::Result;
use crate::grammar::Source;
use crate::log::Record;
use crate::memory::Lease;
use crate::worker::{Command, Update, Updates};

/// Requests that have been read, but not submitted.
pub struct Submission {
    pub requests: Vec<Request>,
    /// How many places of the slots and the queue they take.
    pub places: usize,
    pub grammar: Option<Source>,
    pub is_stream: bool,
    /// Whether each token comes with the times so far.
    pub wants_timings: bool,
    /// For the memory of all of these.
    pub lease: Lease,
}

/// Requests that the engine has taken. Dropping this cancels them.
pub struct Job {
    updates: mpsc::UnboundedReceiver<(usize, Update)>,
    /// Covers the tokens in `updates`, and those that have been taken out until it is shrunk.
    pub tokens_lease: Arc<Lease>,
    pub unfinished: usize,
    pub record: Record,
    _requests_lease: Lease,
    _places: OwnedSemaphorePermit,
}

impl Job {
    pub async fn submit(app: &App, submission: Submission, record: Record) -> Result<Self> {
        let Submission { mut requests, places, grammar, is_stream, wants_timings, lease } =
            submission;
        let unfinished = requests.len();
        let places = app.reserve(places)?;
        if let Some(source) = grammar {
            let guide = app.model.compilers.compile(source).await?;
            for request in &mut requests {
                request.constraint = Some(Box::new(guide.clone()));
            }
        }
        record.submitted(unfinished, requests.iter().map(|request| request.prompt.len()).sum());

        let (sender, receiver) = mpsc::unbounded_channel();
        let tokens_lease =
            Arc::new(if is_stream { app.memory.backlog() } else { app.memory.response() });
        let updates = Updates { sender, lease: Arc::clone(&tokens_lease), wants_timings };
        app.ask(|reply| Command::Generate { requests, updates, reply }).await?;
        Ok(Self {
            updates: receiver,
            tokens_lease,
            unfinished,
            record,
            _requests_lease: lease,
            _places: places,
        })
    }

    /// The next update, and the index of its request. It is safe to cancel.
    pub async fn next(&mut self) -> (usize, Update) {
        let stopped = || (0, Update::Failed(engine_stopped().into()));
        let (index, update) = self.updates.recv().await.unwrap_or_else(stopped);
        match &update {
            Update::Token(_) => self.record.token(),
            Update::Done(ending) => {
                self.unfinished -= 1;
                self.record.ended(ending);
            }
            _ => {}
        }
        (index, update)
    }

    pub fn has_update(&self) -> bool {
        !self.updates.is_empty()
    }
}
