//! The thread that owns the engine. It never waits for a client.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kvern::{Engine, Event, Outcome, Progress, Request, RequestId, SlotInfo, Summary};
use kvern::{Token, Usage};
use tokio::sync::{mpsc, oneshot};

use crate::error::{ApiError, Result};
use crate::memory::Lease;
use crate::report::{Ending, Totals};

pub enum Command {
    /// Starts all of the requests, or none.
    Generate {
        requests: Vec<Request>,
        updates: Updates,
        reply: oneshot::Sender<Result<()>>,
    },
    Slot(SlotTask),
    /// Ends the thread, whatever is still running.
    Stop {
        /// Whether the cache's folder first gets what it lacks.
        flushes: bool,
    },
}

/// The way to one client.
#[derive(Clone)]
pub struct Updates {
    /// Each update comes with the index of its request among those of one command.
    pub sender: UpdateSender,
    /// Bounds the channel. The worker adds each token's [`token_bytes`], and the receiver takes
    /// them off again.
    pub lease: Arc<Lease>,
    pub wants_timings: bool,
}

type UpdateSender = mpsc::UnboundedSender<(usize, Update)>;

/// The updates of one step, each with its client and its request's index.
pub type Deliveries = Vec<(UpdateSender, usize, Update)>;

/// Hands each step's updates to their clients, on the runtime's thread. So the engine's thread wakes
/// that one only once in a step, however many clients there are.
pub async fn deliver(mut steps: mpsc::UnboundedReceiver<Deliveries>) {
    while let Some(deliveries) = steps.recv().await {
        for (client, index, update) in deliveries {
            let _ = client.send((index, update));
        }
    }
}

pub enum Update {
    Progress(Progress),
    PromptToken(Token),
    /// Comes before a token.
    Timings(Box<Summary>),
    Token(Token),
    Done(Box<Ending>),
    Failed(Box<ApiError>),
}

/// About how much memory a token takes on its way to the client.
pub fn token_bytes(token: &Token) -> usize {
    size_of::<(usize, Update)>() + token.text.len() + size_of_val(&token.alternatives[..])
}

pub struct SlotTask {
    pub slot: usize,
    pub action: SlotAction,
    pub reply: oneshot::Sender<Result<SlotOutcome>>,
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
#[derive(Clone, Default)]
pub struct Status {
    pub slots: Vec<SlotInfo>,
    pub usage: Usage,
    pub totals: Totals,
    pub cache_bytes: u64,
    pub can_draft: bool,
    /// Why the device has failed for good, if it has.
    pub failure: Option<String>,
}

/// The worker writes the status and the routes read it. Writing it wakes no thread.
#[derive(Clone, Default)]
pub struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    pub fn get(&self) -> Status {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Client {
    updates: Updates,
    index: usize,
}

pub struct Worker {
    engine: Engine,
    status: SharedStatus,
    steps: mpsc::UnboundedSender<Deliveries>,
    clients: HashMap<RequestId, Client>,
    /// Those that wait, and by slot those that are under way, with when they began.
    slot_tasks: Vec<SlotTask>,
    transfers: HashMap<usize, (SlotTask, Instant)>,
    totals: Totals,
}

impl Worker {
    /// `steps` leads to [`deliver`].
    pub fn new(
        engine: Engine,
        status: SharedStatus,
        steps: mpsc::UnboundedSender<Deliveries>,
    ) -> Self {
        let worker = Self {
            engine,
            status,
            steps,
            clients: HashMap::new(),
            slot_tasks: Vec::new(),
            transfers: HashMap::new(),
            totals: Totals::default(),
        };
        worker.publish_status();
        worker
    }

    /// Works until it is told to stop, or nothing can send a command any more.
    pub fn run(mut self, commands: &Receiver<Command>) {
        loop {
            let is_idle = self.engine.is_idle();
            let Ok(first) = is_idle.then(|| commands.recv()).transpose() else { return };
            for command in first.into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Generate { requests, updates, reply } => {
                        let outcome = self.submit(requests, &updates);
                        self.publish_status();
                        let _ = reply.send(outcome);
                    }
                    Command::Slot(task) => {
                        self.slot_tasks.push(task);
                        self.try_slot_tasks();
                    }
                    Command::Stop { flushes: true } => return self.flush(),
                    Command::Stop { flushes: false } => return,
                }
            }
            // A slot that has come free goes to a waiting task before the next step can fill it.
            if self.cancel_abandoned() {
                self.try_slot_tasks();
            }
            if self.step() | self.answer_transfers() || self.engine.is_idle() {
                self.try_slot_tasks();
            }
        }
    }

    fn publish_status(&self) {
        let status = Status {
            slots: self.engine.slots(),
            usage: self.engine.usage(),
            totals: self.totals,
            cache_bytes: self.engine.session().memory().cache,
            can_draft: self.engine.session().can_draft(),
            failure: self.engine.failure().map(str::to_owned),
        };
        let previous = std::mem::replace(&mut *self.status.lock(), status);
        if let (None, Some(cause)) = (previous.failure, self.engine.failure()) {
            tracing::error!("the device has failed, and the server must be restarted: {cause}");
        }
    }

    /// Cancels the requests whose clients have left, and says whether there were any.
    fn cancel_abandoned(&mut self) -> bool {
        let before = self.clients.len();
        for (id, _) in self.clients.extract_if(|_, client| client.updates.sender.is_closed()) {
            self.engine.cancel(id);
            self.totals.cancelled += 1;
        }
        let has_cancelled = self.clients.len() < before;
        if has_cancelled {
            self.publish_status();
        }
        has_cancelled
    }

    fn submit(&mut self, requests: Vec<Request>, updates: &Updates) -> Result<()> {
        // After an error the receiver is dropped, which cancels the requests that came before it.
        for (index, request) in requests.into_iter().enumerate() {
            let id = self.engine.submit(request)?;
            self.clients.insert(id, Client { updates: updates.clone(), index });
        }
        Ok(())
    }

    /// Passes on the events of one step, and says whether a request has ended.
    fn step(&mut self) -> bool {
        if self.engine.is_idle() {
            return false;
        }
        let clients_before = self.clients.len();
        let events = self.engine.step();
        let mut deliveries = Vec::with_capacity(events.len());
        for (id, event) in events {
            if matches!(event, Event::Token(_)) {
                deliveries.extend(self.timings(id));
            }
            deliveries.extend(self.delivery(id, event));
        }
        // The status goes first, so that a client that has its answer finds it in `/metrics`.
        self.publish_status();
        if !deliveries.is_empty() {
            let _ = self.steps.send(deliveries);
        }
        self.clients.len() < clients_before
    }

    /// The times so far, for a client that wants them with each token.
    fn timings(&self, id: RequestId) -> Option<(UpdateSender, usize, Update)> {
        let Client { updates, index } =
            self.clients.get(&id).filter(|it| it.updates.wants_timings)?;
        Some((updates.sender.clone(), *index, Update::Timings(self.engine.summary(id)?.into())))
    }

    /// What an event means for its client. A client is forgotten with its last update.
    fn delivery(&mut self, id: RequestId, event: Event) -> Option<(UpdateSender, usize, Update)> {
        let Client { updates, index } = self.clients.get(&id)?;
        let to_client = |update| Some((updates.sender.clone(), *index, update));
        let kind =
            if matches!(event, Event::Token(_)) { Update::Token } else { Update::PromptToken };
        let last_update = match event {
            Event::Progress(progress) => return to_client(Update::Progress(progress)),
            Event::Token(token) | Event::PromptToken(token) => {
                match updates.lease.grow(token_bytes(&token)) {
                    Ok(()) => return to_client(kind(token)),
                    Err(error) => {
                        self.engine.cancel(id);
                        self.totals.cancelled += 1;
                        Update::Failed(error.into())
                    }
                }
            }
            Event::Done(outcome) => Update::Done(self.ending(outcome).into()),
            Event::Failed(error) => Update::Failed(ApiError::from(error).into()),
            _ => return None,
        };
        let Client { updates, index } = self.clients.remove(&id)?;
        Some((updates.sender, index, last_update))
    }

    fn ending(&mut self, outcome: Outcome) -> Ending {
        let tokens = outcome.summary.prompt_tokens + outcome.summary.generated_tokens;
        let ending = Ending { outcome, cache_bytes: self.engine.cache_bytes(tokens) };
        self.totals.add(&ending);
        ending
    }

    /// A task waits while its slot is busy.
    fn try_slot_tasks(&mut self) {
        for task in std::mem::take(&mut self.slot_tasks) {
            if task.reply.is_closed() {
                continue;
            }
            let is_busy = self.engine.slots()[task.slot].request.is_some()
                || self.transfers.contains_key(&task.slot)
                || self.slot_tasks.iter().any(|earlier| earlier.slot == task.slot);
            if is_busy {
                self.slot_tasks.push(task);
                continue;
            }
            let started = Instant::now();
            let erased = match &task.action {
                SlotAction::Save(path) => self.engine.begin_save(task.slot, path).map(|()| None),
                SlotAction::Restore(path) => {
                    self.engine.begin_restore(task.slot, path).map(|()| None)
                }
                SlotAction::Erase => self.engine.erase_slot(task.slot).map(Some),
            };
            match erased.transpose() {
                Some(erased) => self.answer(task, started, erased.map(|tokens| (tokens, 0))),
                None => drop(self.transfers.insert(task.slot, (task, started))),
            }
        }
    }

    /// Answers the saves and restores that have ended, and says whether there were any.
    fn answer_transfers(&mut self) -> bool {
        let before = self.transfers.len();
        for (slot, outcome) in self.engine.take_transfers() {
            if let Some((task, started)) = self.transfers.remove(&slot) {
                self.answer(task, started, outcome.map(|saved| (saved.tokens, saved.bytes)));
            }
        }
        self.transfers.len() < before
    }

    /// `sizes` is in tokens and in bytes.
    fn answer(&self, task: SlotTask, started: Instant, sizes: kvern::Result<(usize, u64)>) {
        self.publish_status();
        let outcome =
            sizes.map(|(tokens, bytes)| SlotOutcome { tokens, bytes, time: started.elapsed() });
        let _ = task.reply.send(outcome.map_err(ApiError::from));
    }

    /// Ends all requests, and gives the disk what it lacks of them.
    fn flush(&mut self) {
        self.clients.drain().for_each(|(id, _)| self.engine.cancel(id));
        while !self.engine.is_idle() {
            self.engine.step();
        }
    }
}
