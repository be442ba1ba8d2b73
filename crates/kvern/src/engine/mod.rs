//! Many requests at once, over one pool of pages.

mod job;
mod lines;
mod prompt_outputs;
mod request;
mod scheduler;
mod sizes;
mod slots;
mod stepping;
mod stop_strings;
mod tokens;
mod transfers;

use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use kvern_formats::{CacheLayout, PAGE_TOKENS};
use kvern_ops::CacheShape;

use self::job::Job;
pub use self::request::{Constraint, Event, Outcome, Progress, Request, RequestId, Token};
use self::scheduler::{Chunk, Scheduler, StepLimits, Task};
use self::sizes::Sizes;
pub use self::slots::SlotInfo;
use self::tokens::Sampling;
use self::transfers::Transfer;
use crate::cache::Folder;
use crate::drafts::{DraftTotals, Drafter};
use crate::error::require;
use crate::options::{MAX_CONTEXT, check_length};
use crate::plan::plan_sequences;
use crate::{
    CacheType, Device, DeviceKind, Model, Placement, Plan, Result, Sampler, Saved, Session,
    SessionOptions, Summary, Tokenizer,
};

/// How much an [`Engine`] takes on at once.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most requests that run together: 1 to 256.
    pub slots: usize,
    /// The most tokens in the cache, over all requests and what is kept for later ones. By default,
    /// a full context for each slot, or half of what would fit in memory if that is less. The cache
    /// grows as it fills, unless [`Engine::warm_up`] allocates it. A size that is given here must
    /// [fit](SessionOptions::fit) whole.
    pub pool_tokens: Option<usize>,
    /// The most RAM for what leaves the pool, from where later requests get it back. By default none,
    /// unless the pool is on a discrete GPU: then 8 GiB, or a quarter of the machine's if that is less.
    pub cache_ram_bytes: Option<u64>,
    /// A folder that keeps what requests have computed, for later processes too. Anyone who can read its
    /// files can learn the prompts. With one, [`Engine::new`] reads all the weights, to identify the model.
    pub cache_dir: Option<PathBuf>,
    /// The most that those files take; by default, 32 GiB.
    pub cache_dir_bytes: u64,
}

const USUAL_CACHE_RAM_BYTES: u64 = 8 << 30;

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            slots: 4,
            pool_tokens: None,
            cache_ram_bytes: None,
            cache_dir: None,
            cache_dir_bytes: 32 << 30,
        }
    }
}

/// How busy an [`Engine`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Usage {
    /// The requests that have a slot.
    pub running: usize,
    /// Those that wait for one, or for pages.
    pub waiting: usize,
    /// The most tokens that the pool holds.
    pub pool_tokens: usize,
    /// The tokens that the pages in use have room for, those that are only kept for later included.
    pub held_tokens: usize,
    /// The passes through the model so far.
    pub steps: u64,
    /// How often a running request has had to give up its pages to an older one, and wait again.
    pub preemptions: u64,
    /// About how many of the held tokens running requests need.
    pub busy_tokens: usize,
    /// How much of [`EngineOptions::cache_ram_bytes`] is in use.
    pub cache_ram_bytes: u64,
    /// The tokens that have come back from RAM or the disk.
    pub loaded_tokens: u64,
    #[doc(hidden)]
    pub drafts: DraftTotals,
}

/// Generates many texts at once. Each step gives every running text a token and takes a chunk of
/// the waiting prompts, in one pass over the weights. Requests with a common prefix share its pages,
/// which stay in the cache until their room is needed.
///
/// ```
/// use kvern::{Device, DeviceChoice, Engine, EngineOptions, Event, ModelFiles, Request};
///
/// let files = ModelFiles::open("../../testdata/tiny-llama/hf")?;
/// let (model, device) = (files.model()?, Device::open(&DeviceChoice::Cpu, None)?);
/// let options = (Default::default(), EngineOptions::default());
/// let mut engine = Engine::new(&model, files.tokenizer()?, &device, &options.0, &options.1)?;
/// for prompt in [vec![40, 41], vec![50, 51, 52]] {
///     let mut request = Request::new(prompt);
///     request.max_tokens = Some(8);
///     engine.submit(request)?;
/// }
/// while !engine.is_idle() {
///     for (id, event) in engine.step() {
///         match event {
///             Event::Token(token) => println!("{id:?}: {}", token.text),
///             Event::Done(outcome) => assert!(outcome.summary.generated_tokens <= 8),
///             Event::Failed(error) => return Err(error),
///             _ => {}
///         }
///     }
/// }
/// # Ok::<(), kvern::Error>(())
/// ```
pub struct Engine {
    session: Session,
    tokenizer: Tokenizer,
    scheduler: Scheduler<Job>,
    pool_pages: usize,
    /// Whether the pool is in a discrete GPU's own memory.
    has_pool_on_card: bool,
    /// Whether the next step is launched before the last one's events are returned.
    runs_ahead: bool,
    /// Whether each row of logits is fetched whole, for [`Session::logits`].
    pub(crate) fetches_logits: bool,
    /// Whether a draft's tokens are accepted one in each call of [`Self::step`].
    pauses_at_tokens: bool,
    /// The step that has been launched but not settled, if any.
    in_flight: Vec<Chunk>,
    /// When, if its time is one for the drafter to learn from.
    launched: Option<Instant>,
    drafter: Drafter,
    /// A generator's settled step, while its draft is right and the caller has yet to ask for the next token.
    paused: Option<Sampling>,
    /// Those that are yet to be returned.
    events: Vec<(RequestId, Event)>,
    /// By slot: the saves and restores that are under way, and those that are yet to be reported.
    transfers: Vec<(usize, Transfer)>,
    ended_transfers: Vec<(usize, Result<Saved>)>,
    failure: Option<String>,
    requests: u64,
}

impl Engine {
    /// Loads a model. [`SessionOptions::context`] limits each request, as does the pool's size.
    pub fn new(
        model: &Model,
        tokenizer: Tokenizer,
        device: &Device,
        session_options: &SessionOptions,
        options: &EngineOptions,
    ) -> Result<Self> {
        let sizes = Sizes::of(model, device, session_options, options)?;
        let mut session = Session::for_sequences(model, device, &sizes.session, options.slots)?;
        session.set_context(sizes.context);
        let placement = session.placement().clone();
        let is_on_gpu = placement.gpu_layers == placement.layers;
        let tokens = session.step_tokens();
        let outputs = sizes.session.step_outputs.min(tokens);
        // A CPU is as fast on one page of a prompt as on several, and a GPU ends a usual step sooner.
        let limits = match is_on_gpu {
            true => StepLimits {
                tokens,
                outputs,
                for_each_prompt: sizes.session.step_tokens,
                for_all_prompts: tokens,
            },
            false => StepLimits {
                tokens,
                outputs,
                for_each_prompt: PAGE_TOKENS,
                for_all_prompts: PAGE_TOKENS,
            },
        };
        let mut engine = Self::with_session(session, tokenizer, options.slots, limits)?;
        engine.pool_pages = sizes.pool_tokens.div_ceil(PAGE_TOKENS);
        engine.session.cache_mut().limit_pool(engine.pool_pages);
        if let Some(draft) = engine.session.draft_session() {
            draft.cache_mut().limit_pool(engine.pool_pages);
        }
        let has_own_caches = placement.shared_caches + placement.cpu_caches == 0;
        engine.has_pool_on_card = has_own_caches && device.info().kind == DeviceKind::DiscreteGpu;
        // Otherwise launching a step would block, and only hold the last one's events back.
        let has_one_device = placement.gpus.len() == 1 && placement.layers_with_experts_in_ram == 0;
        engine.runs_ahead =
            is_on_gpu && has_one_device && has_own_caches && placement.fallbacks.is_empty();
        engine.add_tiers(device, options)?;
        Ok(engine)
    }

    fn add_tiers(&mut self, device: &Device, options: &EngineOptions) -> Result<()> {
        let is_on_card = device.info().kind == DeviceKind::DiscreteGpu
            && self.session.placement().device_caches > 0;
        let usual = device.cpu().info().memory_bytes.unwrap_or(0) / 4;
        let usual = if is_on_card { usual.min(USUAL_CACHE_RAM_BYTES) } else { 0 };
        let ram_bytes = options.cache_ram_bytes.unwrap_or(usual);
        let folder = options.cache_dir.as_deref().map(|path| Folder {
            path,
            limit: options.cache_dir_bytes,
            identity: self.session.origin().to_bytes(),
        });
        if ram_bytes == 0 && folder.is_none() {
            return Ok(());
        }
        self.session.cache_mut().add_tiers(ram_bytes, folder)
    }

    /// The engine of a [`Generator`](crate::Generator). Its one slot shares nothing, and it commits
    /// nothing ahead of the caller.
    pub(crate) fn with_one_slot(session: Session, tokenizer: Tokenizer) -> Result<Self> {
        let tokens = session.step_tokens();
        let limits =
            StepLimits { tokens, outputs: 1, for_each_prompt: tokens, for_all_prompts: tokens };
        let engine = Self::with_session(session, tokenizer, 1, limits)?;
        Ok(Self { fetches_logits: true, pauses_at_tokens: true, ..engine })
    }

    fn with_session(
        mut session: Session,
        tokenizer: Tokenizer,
        slots: usize,
        limits: StepLimits,
    ) -> Result<Self> {
        Ok(Self {
            scheduler: Scheduler::new(session.cache_mut(), slots, limits)?,
            drafter: Drafter::new(&mut session, slots)?,
            launched: None,
            paused: None,
            pool_pages: session.context().div_ceil(PAGE_TOKENS),
            session,
            tokenizer,
            has_pool_on_card: false,
            runs_ahead: false,
            fetches_logits: false,
            pauses_at_tokens: false,
            in_flight: Vec::new(),
            events: Vec::new(),
            transfers: Vec::new(),
            ended_transfers: Vec::new(),
            failure: None,
            requests: 0,
        })
    }

    /// Works out what [`Self::new`] and a full pool would allocate, for all the slots. The plan's
    /// context is the pool's size. No weight is read.
    pub fn plan(
        model: &Model,
        device: &Device,
        session_options: &SessionOptions,
        options: &EngineOptions,
    ) -> Result<Plan> {
        Ok(Self::plan_with_placement(model, device, session_options, options)?.0)
    }

    /// The same, with where the engine's parts would go.
    #[doc(hidden)]
    pub fn plan_with_placement(
        model: &Model,
        device: &Device,
        session_options: &SessionOptions,
        options: &EngineOptions,
    ) -> Result<(Plan, Placement)> {
        let Sizes { mut session, pool_tokens, .. } =
            Sizes::of(model, device, session_options, options)?;
        session.context = Some(pool_tokens.min(MAX_CONTEXT));
        plan_sequences(model, device, &session, options.slots)
    }

    /// Does now what would keep the first requests waiting: it compiles the kernels for every size
    /// of step, and reads the weights once. On a discrete GPU it also allocates the whole pool,
    /// because growing that stops every request. The engine must be idle.
    pub fn warm_up(&mut self) -> Result<()> {
        require!(self.is_idle(), "an engine can be warmed up only while it is idle");
        if let Some(draft) = self.session.draft_session() {
            draft.cache_mut().executor().warm_up()?;
        }
        let cache = self.session.cache_mut();
        cache.executor().warm_up()?;
        if self.has_pool_on_card {
            match cache.allocate_pool() {
                Err(error) if error.is_shortage() => {
                    tracing::warn!("the cache will grow as it fills: {error}")
                }
                outcome => outcome?,
            }
        }
        let mut sequences = self.scheduler.slots().iter().map(|slot| slot.sequence);
        let Some(empty) = sequences.find(|&sequence| cache.tokens(sequence).is_empty()) else {
            return Ok(());
        };
        // The step is never committed.
        cache.begin_step();
        let pushed = cache.push(empty, &[0], 1, None);
        let outcome =
            pushed.and_then(|()| self.session.submit(true)).and_then(|()| self.session.collect());
        self.session.cache_mut().rewind(empty, 0);
        outcome
    }

    /// Why the device can do no more work, once a request has found that out. It does not recover.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// The session, for its memory, its placement and the context of one request.
    pub fn session(&self) -> &Session {
        &self.session
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Checks a request and queues it. Requests start in the order in which they came.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        for &(token, _) in &request.sampler.bias {
            self.session.check_vocabulary(&[token])?;
        }
        let sampler = Sampler::new(std::mem::take(&mut request.sampler))?;
        self.submit_with_sampler(request, sampler)
    }

    /// The same, with a sampler in place of [`Request::sampler`].
    pub(crate) fn submit_with_sampler(
        &mut self,
        mut request: Request,
        sampler: Sampler,
    ) -> Result<RequestId> {
        let prompt = &request.prompt;
        require!(!prompt.is_empty(), "the prompt is empty: give the model some text to continue");
        check_length(prompt.len(), self.session.context())?;
        self.session.check_vocabulary(prompt)?;
        request.slot.map_or(Ok(()), |slot| self.check_slot(slot))?;
        let job = Job::new(&mut request, sampler, &self.tokenizer)?;
        let id = RequestId(self.requests);
        self.requests += 1;
        let mut task = Task::new(id, request.prompt, job);
        task.wants_every_output = task.job.prompt_outputs.needs_every_token();
        task.reuse = request.reuse && !task.wants_every_output;
        task.wanted_slot = request.slot;
        self.scheduler.enqueue(task);
        Ok(id)
    }

    /// Ends a request, with no further event. What it has computed stays for reuse. For one that is
    /// running, this waits until the device has finished any pass that is under way.
    pub fn cancel(&mut self, id: RequestId) {
        if !self.scheduler.dequeue(id) && self.scheduler.slot_of(id).is_some() {
            self.settle();
        }
        if let Some(slot) = self.scheduler.slot_of(id) {
            self.paused = None;
            self.scheduler.finish(self.session.cache_mut(), slot);
        }
        self.events.retain(|(other, _)| *other != id);
    }

    /// Whether no request is running or waiting, and [`Self::step`] has returned every event and has
    /// nothing left to store.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
            && self.events.is_empty()
            && !self.session.cache().has_entries_to_store()
    }

    /// The counts so far of a request that is running.
    pub fn summary(&self, id: RequestId) -> Option<Summary> {
        self.scheduler.slot_of(id).map(|slot| self.scheduler.task(slot).job.summary)
    }

    /// The requests and the pool now.
    pub fn usage(&self) -> Usage {
        let (cache_ram_bytes, loaded_tokens) = self.session.cache().tier_usage();
        Usage {
            busy_tokens: self.session.cache().busy_page_count() * PAGE_TOKENS,
            cache_ram_bytes,
            loaded_tokens,
            running: self.scheduler.slots().iter().filter(|slot| slot.task.is_some()).count(),
            waiting: self.scheduler.waiting(),
            pool_tokens: self.pool_pages * PAGE_TOKENS,
            held_tokens: self.session.cache().taken_pages() * PAGE_TOKENS,
            steps: self.scheduler.steps,
            preemptions: self.scheduler.preemptions,
            drafts: self.drafter.totals,
        }
    }

    /// The bytes that one sequence of this length takes: as it is stored, and in an f16 cache.
    pub fn cache_bytes(&self, tokens: usize) -> [u64; 2] {
        let capacity = self.session.cache().retention().capacity(tokens);
        let in_f16 = |layout: CacheLayout| {
            let heads = layout.kv_heads();
            let size = layout.head_size();
            CacheLayout::new(CacheType::F16, CacheType::F16, heads, size).unwrap_or(layout)
        };
        self.session.cache().shapes().iter().fold([0, 0], |[stored, plain], &shape| {
            let dense = match shape {
                CacheShape::Full(layout) => CacheShape::Full(in_f16(layout)),
                CacheShape::Window(layout, window) => CacheShape::Window(in_f16(layout), window),
                other => other,
            };
            [stored + shape.bytes(capacity), plain + dense.bytes(capacity)]
        })
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("usage", &self.usage()).finish_non_exhaustive()
    }
}
