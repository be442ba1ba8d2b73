//! The thread that owns the engine. It never waits for a client.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use kvern::{Engine, Error, Event, Outcome, Request, RequestId, SlotInfo, Token, Usage};
use tokio::sync::{mpsc, oneshot, watch};

use crate::error::{ApiError, Result};
use crate::report::{Ending, Totals};

pub enum Command {
    /// Starts all of the requests, or none.
    Generate {
        requests: Vec<Request>,
        updates: Updates,
        verdict: oneshot::Sender<Result<()>>,
    },
    Slot(SlotTask),
}

/// Each update comes with its request's place among those of one command. The channel has no
/// limit of its own, but a request sends no more than the context's worth of tokens.
pub type Updates = mpsc::UnboundedSender<(usize, Update)>;

pub enum Update {
    Token(Token),
    Done(Ending),
    Failed(ApiError),
}

pub struct SlotTask {
    pub slot: usize,
    pub action: SlotAction,
    pub verdict: oneshot::Sender<Result<SlotOutcome>>,
}

pub enum SlotAction {
    Save(PathBuf),
    Restore(PathBuf),
    Erase,
}

pub struct SlotOutcome {
    pub tokens: usize,
    pub bytes: u64,
    pub time: Duration,
}

/// The engine as of its last step, so that asking about it need not wait for the next.
pub struct Status {
    /// Each with a number for the request that it is running.
    pub slots: Vec<(SlotInfo, Option<u64>)>,
    pub usage: Usage,
    pub totals: Totals,
    pub cache_bytes: u64,
}

struct Client {
    updates: Updates,
    index: usize,
    number: u64,
}

pub struct Worker {
    engine: Engine,
    clients: HashMap<RequestId, Client>,
    slot_tasks: Vec<SlotTask>,
    submitted: u64,
    totals: Totals,
}

impl Worker {
    pub fn new(engine: Engine) -> Self {
        let (clients, slot_tasks, totals) = Default::default();
        Self { engine, clients, slot_tasks, submitted: 0, totals }
    }

    pub fn status(&self) -> Status {
        let number = |slot: &SlotInfo| Some(self.clients.get(&slot.request?)?.number);
        let slots = self.engine.slots().into_iter().map(|slot| (number(&slot), slot));
        Status {
            slots: slots.map(|(number, slot)| (slot, number)).collect(),
            usage: self.engine.usage(),
            totals: self.totals,
            cache_bytes: self.engine.session().memory().cache,
        }
    }

    /// Works until nothing can send a command any more.
    pub fn run(mut self, commands: &Receiver<Command>, status: &watch::Sender<Status>) {
        loop {
            let is_idle = self.engine.is_idle();
            let Ok(first) = is_idle.then(|| commands.recv()).transpose() else { return };
            for command in first.into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Slot(task) => {
                        self.slot_tasks.push(task);
                        self.try_slot_tasks(status);
                    }
                    Command::Generate { requests, updates, verdict } => {
                        let outcome = self.submit(requests, &updates);
                        status.send_replace(self.status());
                        let _ = verdict.send(outcome);
                    }
                }
            }
            for work in [Self::cancel_abandoned, Self::step] {
                let before = self.clients.len();
                work(&mut self, status);
                if self.clients.len() < before {
                    self.try_slot_tasks(status);
                }
            }
        }
    }

    fn cancel_abandoned(&mut self, status: &watch::Sender<Status>) {
        for (id, _) in self.clients.extract_if(|_, client| client.updates.is_closed()) {
            self.engine.cancel(id);
            self.totals.cancelled += 1;
        }
        status.send_replace(self.status());
    }

    fn submit(&mut self, requests: Vec<Request>, updates: &Updates) -> Result<()> {
        // After a refusal the receiver is dropped, which cancels the requests before it.
        for (index, request) in requests.into_iter().enumerate() {
            let client = Client { updates: updates.clone(), index, number: self.submitted };
            self.clients.insert(self.engine.submit(request)?, client);
            self.submitted += 1;
        }
        Ok(())
    }

    fn step(&mut self, status: &watch::Sender<Status>) {
        if self.engine.is_idle() {
            return;
        }
        let mut updates = Vec::new();
        for (id, event) in self.engine.step() {
            let update = match event {
                Event::Token(token) => Update::Token(token),
                Event::Done(outcome) => Update::Done(self.ending(outcome)),
                Event::Failed(error) => {
                    tracing::warn!("a request failed: {error}");
                    Update::Failed(error.into())
                }
                _ => continue,
            };
            updates.push((id, update));
        }
        // A client that has its answer must find it counted.
        status.send_replace(self.status());
        for (id, update) in updates {
            let is_last = !matches!(update, Update::Token(_));
            if let Some(client) = self.clients.get(&id) {
                let _ = client.updates.send((client.index, update));
            }
            if is_last {
                self.clients.remove(&id);
            }
        }
    }

    fn ending(&mut self, outcome: Outcome) -> Ending {
        let tokens = outcome.summary.prompt_tokens + outcome.summary.generated_tokens;
        let ending = Ending { outcome, cache_bytes: self.engine.cache_bytes(tokens) };
        self.totals.add(&ending);
        ending
    }

    /// A task waits while its slot is busy, or while running requests hold the room that it needs.
    fn try_slot_tasks(&mut self, status: &watch::Sender<Status>) {
        for task in std::mem::take(&mut self.slot_tasks) {
            if task.verdict.is_closed() {
                continue;
            }
            let is_busy = self.engine.slots()[task.slot].request.is_some()
                || self.slot_tasks.iter().any(|earlier| earlier.slot == task.slot);
            match (!is_busy).then(|| self.act(task.slot, &task.action)) {
                None => self.slot_tasks.push(task),
                Some(Err(Error::PoolFull)) if !self.engine.is_idle() => {
                    self.slot_tasks.push(task);
                }
                Some(outcome) => {
                    status.send_replace(self.status());
                    let _ = task.verdict.send(outcome.map_err(ApiError::from));
                }
            }
        }
    }

    fn act(&mut self, slot: usize, action: &SlotAction) -> kvern::Result<SlotOutcome> {
        let (started, sizes) = (Instant::now(), |saved: kvern::Saved| (saved.tokens, saved.bytes));
        let (tokens, bytes) = match action {
            SlotAction::Save(path) => sizes(self.engine.save_slot(slot, path)?),
            SlotAction::Restore(path) => sizes(self.engine.restore_slot(slot, path)?),
            SlotAction::Erase => (self.engine.erase_slot(slot)?, 0),
        };
        Ok(SlotOutcome { tokens, bytes, time: started.elapsed() })
    }
}
