//! Many requests at once, over one pool of pages.

mod batch;
mod job;
mod prefixes;
mod request;
mod room;
mod slots;
mod stop_strings;

use std::collections::BTreeMap;
use std::fmt;

use kvern_formats::{CacheLayout, PAGE_TOKENS};
use kvern_ops::CacheShape;

use self::job::Job;
use self::prefixes::Prefixes;
pub use self::request::{Constraint, Event, Outcome, Request, RequestId, Token};
use self::slots::Slot;
pub use self::slots::SlotInfo;
use crate::error::require;
use crate::options::check_length;
use crate::{CacheType, Device, Model, Result, Session, SessionOptions, Tokenizer, plan};

const MAX_SLOTS: usize = 256;

/// How much an [`Engine`] takes on at once.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most requests that run together: 1 to 256.
    pub slots: usize,
    /// The most tokens in the cache, over all requests and what is kept for later ones. By default,
    /// a full context for each slot, or half of what would fit in memory if that is less. The cache
    /// grows as it fills. A size that is given here must fit a discrete GPU whole.
    pub pool_tokens: Option<usize>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { slots: 4, pool_tokens: None }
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
    prefixes: Prefixes,
    slots: Vec<Slot>,
    waiting: BTreeMap<RequestId, Job>,
    pool_pages: usize,
    /// The most tokens of prompts in a step that texts are waiting for.
    prompt_share: usize,
    events: Vec<(RequestId, Event)>,
    requests: u64,
    steps: u64,
    preemptions: u64,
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
        let &EngineOptions { slots, pool_tokens } = options;
        require!((1..=MAX_SLOTS).contains(&slots), "there are 1 to {MAX_SLOTS} slots, not {slots}");
        let mut options = session_options.clone();
        let context = options.context_for(model)?;
        // Each running text needs a token of every step, and a prompt needs one to get anywhere.
        (options.step_tokens, options.step_outputs) = (options.step_tokens.max(slots), slots);
        options.context = pool_tokens.or(options.context);
        let pool_tokens = match pool_tokens {
            Some(tokens) => tokens,
            None => {
                let longest = plan(model, device, &options)?.longest_context;
                let affordable = longest.map_or(0, |tokens| (tokens / 2).max(PAGE_TOKENS));
                let least = options.context.or(longest.is_none().then_some(context));
                context.saturating_mul(slots).min(affordable).max(least.unwrap_or(0))
            }
        };
        let mut session = Session::new(model, device, &options)?;
        let pool_pages = pool_tokens.div_ceil(PAGE_TOKENS);
        (session.context, session.pool.page_limit) = (context.min(pool_tokens), Some(pool_pages));
        let is_on_gpu = session.placement().gpu_layers == session.placement().layers;
        Ok(Self {
            tokenizer,
            prefixes: Prefixes::new(pool_pages, slots * session.retention.checkpoints),
            slots: (0..slots)
                .map(|_| session.add_sequence().map(Slot::new))
                .collect::<Result<_>>()?,
            waiting: BTreeMap::new(),
            pool_pages,
            // A CPU is as fast on one page as on several, and a GPU ends a whole step sooner. A
            // mixture's larger step would keep texts waiting, so it is only for when there are none.
            prompt_share: if is_on_gpu { options.step_tokens } else { PAGE_TOKENS },
            session,
            events: Vec::new(),
            requests: 0,
            steps: 0,
            preemptions: 0,
        })
    }

    /// The session, for its memory, its placement and the context of one request.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Checks a request and queues it. Requests start in the order in which they came.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        let Request { prompt, sampler, slot, .. } = &request;
        require!(!prompt.is_empty(), "the prompt is empty: give the model some text to continue");
        check_length(prompt.len(), self.session.context())?;
        self.session.check_vocabulary(prompt)?;
        for &(token, _) in &sampler.bias {
            self.session.check_vocabulary(&[token])?;
        }
        slot.map_or(Ok(()), |slot| self.check_slot(slot))?;
        let id = RequestId(self.requests);
        self.waiting.insert(id, Job::new(id, request, &self.tokenizer)?);
        self.requests += 1;
        Ok(id)
    }

    /// Ends a request at once, with no further event. What it has computed stays for reuse.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.remove(&id);
        if let Some(slot) = self.slots.iter().position(|slot| slot.request() == Some(id)) {
            self.vacate(slot);
        }
    }

    /// Whether no request is running or waiting.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.slots.iter().all(|slot| slot.job.is_none())
    }

    /// Makes one pass through the model, and returns what came of it. That is nothing while there
    /// are only parts of prompts to compute.
    pub fn step(&mut self) -> Vec<(RequestId, Event)> {
        self.keep_room();
        self.admit();
        let chunks = self.choose_chunks();
        self.run(&chunks);
        std::mem::take(&mut self.events)
    }

    /// The requests and the pool now.
    pub fn usage(&self) -> Usage {
        Usage {
            running: self.slots.iter().filter(|slot| slot.job.is_some()).count(),
            waiting: self.waiting.len(),
            pool_tokens: self.pool_pages * PAGE_TOKENS,
            held_tokens: self.session.pool.taken_pages() * PAGE_TOKENS,
            steps: self.steps,
            preemptions: self.preemptions,
        }
    }

    /// The bytes that one sequence of this length takes: as it is stored, and in an f16 cache.
    pub fn cache_bytes(&self, tokens: usize) -> [u64; 2] {
        let capacity = self.session.retention.capacity(tokens);
        let in_f16 = |layout: CacheLayout| {
            let (heads, size) = (layout.kv_heads(), layout.head_size());
            CacheLayout::new(CacheType::F16, CacheType::F16, heads, size).unwrap_or(layout)
        };
        self.session.shapes.iter().fold([0, 0], |[stored, plain], &shape| {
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
