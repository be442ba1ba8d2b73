//! From a prompt to a stream of text.

use std::collections::VecDeque;
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::{
    Engine, Error, Event, Progress, Request, RequestId, Result, Sampler, Saved, Session, Tokenizer,
};

/// Generates text from one sequence: it is an [`Engine`] with one slot. Each prompt reuses what it
/// has in common with the last prompt and its answer, so a chat computes only its new turn.
#[derive(Debug)]
pub struct Generator {
    engine: Engine,
    /// Each text gets a clone, and this one keeps pace, so that the next text has new draws.
    sampler: Sampler,
    /// The latest text. If it was dropped before its end, it keeps the slot until that is needed.
    request: Option<RequestId>,
    watcher: Option<Watcher>,
}

struct Watcher(Box<dyn FnMut(Progress) -> bool + Send>);

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watcher")
    }
}

impl Generator {
    /// Starts a sequence in `session`.
    pub fn new(session: Session, tokenizer: Tokenizer, sampler: Sampler) -> Result<Self> {
        Ok(Self {
            engine: Engine::with_one_slot(session, tokenizer)?,
            sampler,
            request: None,
            watcher: None,
        })
    }

    /// The session, for its memory and placement.
    pub fn session(&self) -> &Session {
        self.engine.session()
    }

    /// The tokenizer, to encode prompts with.
    pub fn tokenizer(&self) -> &Tokenizer {
        self.engine.tokenizer()
    }

    /// Changes how the tokens of later texts are chosen.
    pub fn set_sampler(&mut self, sampler: Sampler) {
        self.sampler = sampler;
    }

    /// Whether [`Session::logits`] has each token's whole row, as it does at first. Sampling seldom
    /// needs that, and fetching it from a GPU takes about 0.1 ms a token.
    pub fn keep_logits(&mut self, keeps: bool) {
        self.engine.fetches_logits = keeps;
    }

    /// Has each later prompt report to `watcher`: as it starts, and after each step. If that returns
    /// false, the prompt ends with [`Error::Cancelled`].
    pub fn watch_prompts(&mut self, watcher: Option<Box<dyn FnMut(Progress) -> bool + Send>>) {
        self.watcher = watcher.map(Watcher);
    }

    /// Writes the last prompt and its answer to a file, as [`Session::save`] does.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<Saved> {
        self.engine.save_any_slot(0, path.as_ref())
    }

    /// Reads a saved sequence for the next prompt to reuse, as [`Session::restore`] does.
    pub fn restore(&mut self, path: impl AsRef<Path>) -> Result<Saved> {
        self.end_text();
        self.engine.restore_slot(0, path.as_ref())
    }

    /// Computes a chat template's prompt, and starts a text of its own.
    pub fn reply(&mut self, prompt: &[u32], max_tokens: Option<usize>) -> Result<Generation<'_>> {
        self.start(Request { max_tokens, is_reply: true, ..Request::new(prompt.to_vec()) })
    }

    /// Computes a plain prompt, and starts the text that continues it.
    pub fn complete(
        &mut self,
        prompt: &[u32],
        max_tokens: Option<usize>,
    ) -> Result<Generation<'_>> {
        self.start(Request { max_tokens, ..Request::new(prompt.to_vec()) })
    }

    /// The same with every choice of a request, such as stop strings and a constraint. The sampler is
    /// the generator's, and only a text is given.
    pub fn start(&mut self, mut request: Request) -> Result<Generation<'_>> {
        self.end_text();
        request.reports_progress = self.watcher.is_some();
        request.scores_prompt = false;
        request.pooling = None;
        let id = self.engine.submit_with_sampler(request, self.sampler.clone())?;
        self.request = Some(id);
        let mut events = self.compute_prompt()?;
        let so_far = match events.pop_back() {
            Some(Event::Failed(error)) => return Err(error),
            Some(Event::Done(outcome)) => {
                let summary = outcome.summary;
                events.push_back(Event::Done(outcome));
                summary
            }
            token => {
                events.extend(token);
                self.engine.summary(id).expect("the request is running")
            }
        };
        // The first token is counted once it is read.
        let summary = Summary { generated_tokens: 0, stop: None, ..so_far };
        Ok(Generation {
            generator: self,
            events,
            text: String::new(),
            controls: Vec::new(),
            summary,
            transcript: None,
        })
    }

    /// The events that follow the prompt's progress.
    fn compute_prompt(&mut self) -> Result<VecDeque<Event>> {
        loop {
            let mut events = self.next_events();
            while let Some(&Event::Progress(progress)) = events.front() {
                events.pop_front();
                if self.watcher.as_mut().is_some_and(|Watcher(goes_on)| !goes_on(progress)) {
                    self.end_text();
                    return Err(Error::Cancelled);
                }
            }
            if !events.is_empty() || self.engine.is_idle() {
                return Ok(events);
            }
        }
    }

    /// Steps until there is a token or the text ends. There is no event once it has.
    fn next_events(&mut self) -> VecDeque<Event> {
        let mut events = VecDeque::new();
        while events.is_empty() && !self.engine.is_idle() {
            events.extend(self.engine.step().into_iter().map(|(_, event)| event));
        }
        events
    }

    fn end_text(&mut self) {
        if let Some(id) = self.request.take() {
            self.engine.cancel(id);
        }
    }
}

/// Why a text ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The model ended its text or its turn.
    End,
    /// It reached the number of tokens that was asked for.
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
    /// It came to one of [`Request::stop`](crate::Request::stop).
    StopString,
    /// It passed [`Request::time_limit`](crate::Request::time_limit).
    TimeLimit,
    /// It came to a line with less than [`Request::min_indent`](crate::Request::min_indent).
    Dedent,
}

/// What a [`Generation`] has done so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of those were in the cache already.
    pub reused_tokens: usize,
    /// The time that the others took.
    pub prompt_time: Duration,
    /// The tokens of the text. One that ends it is not counted.
    pub generated_tokens: usize,
    /// The tokens that went through the model after the prompt, whose own logits give the first token.
    /// Without drafts, each takes a pass.
    pub decode_steps: usize,
    /// The time of that and of sampling, without the caller's own.
    pub decode_time: Duration,
    /// The tokens that were drafted and checked.
    pub drafted_tokens: usize,
    /// How many of those were right.
    pub accepted_tokens: usize,
    /// Why the text ended, once it has.
    pub stop: Option<Stop>,
}

/// A text that is being generated. Drop it to stop early.
#[derive(Debug)]
pub struct Generation<'a> {
    generator: &'a mut Generator,
    /// Those of the last step that are yet to be read.
    events: VecDeque<Event>,
    /// What was read last.
    text: String,
    controls: Vec<(usize, u32)>,
    summary: Summary,
    /// Gains the text as it is read.
    pub(crate) transcript: Option<&'a mut String>,
}

impl Generation<'_> {
    /// Generates a token, and returns the text that it completes: nothing for part of a character.
    /// `None` once the text has ended.
    pub fn next_text(&mut self) -> Result<Option<&str>> {
        if self.summary.stop.is_some() {
            return Ok(None);
        }
        if self.events.is_empty() {
            let started = Instant::now();
            self.events = self.generator.next_events();
            self.summary.decode_time += started.elapsed();
            self.summary.decode_steps = self.summary.generated_tokens;
            let latest = match self.events.back() {
                Some(Event::Done(outcome)) => Some(outcome.summary),
                _ => self.generator.request.and_then(|id| self.generator.engine.summary(id)),
            };
            let latest = latest.unwrap_or(self.summary);
            self.summary.drafted_tokens = latest.drafted_tokens;
            self.summary.accepted_tokens = latest.accepted_tokens;
        }
        match self.events.pop_front() {
            Some(Event::Token(token)) => {
                self.generator.sampler.skip_draw();
                self.summary.generated_tokens += 1;
                self.text = token.text;
                self.controls = token.controls;
            }
            Some(Event::Done(outcome)) => {
                if outcome.summary.stop == Some(Stop::End) {
                    self.generator.sampler.skip_draw();
                }
                self.summary.stop = outcome.summary.stop;
                if outcome.text.is_empty() && outcome.controls.is_empty() {
                    return Ok(None);
                }
                self.text = outcome.text;
                self.controls = outcome.controls;
            }
            Some(Event::Failed(error)) => return Err(error),
            _ => return Err(Error::Invalid("this text has already failed".into())),
        }
        if let Some(transcript) = &mut self.transcript {
            transcript.push_str(&self.text);
        }
        Ok(Some(&self.text))
    }

    /// The control tokens among the text that was read last, as in [`Token::controls`](crate::Token).
    pub fn controls(&self) -> &[(usize, u32)] {
        &self.controls
    }

    /// The counts and times so far.
    pub fn summary(&self) -> Summary {
        self.summary
    }

    /// Writes the prompt and the text so far to a file, as [`Session::save`] does.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<Saved> {
        self.generator.save(path)
    }
}
