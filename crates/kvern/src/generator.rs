//! From a prompt to a stream of text.

use std::path::Path;
use std::time::{Duration, Instant};

use kvern_model::StreamDecoder;

use crate::error::require;
use crate::{Result, Sampler, Saved, SequenceId, Session, Tokenizer};

/// Generates text from one sequence. Each prompt reuses what it has in common with the last
/// prompt and its answer, so a chat computes only its new turn.
#[derive(Debug)]
pub struct Generator {
    session: Session,
    sequence: SequenceId,
    tokenizer: Tokenizer,
    sampler: Sampler,
}

impl Generator {
    /// Starts a sequence in `session`.
    pub fn new(mut session: Session, tokenizer: Tokenizer, sampler: Sampler) -> Result<Self> {
        let sequence = session.add_sequence()?;
        Ok(Self { session, sequence, tokenizer, sampler })
    }

    /// The session, for its memory and placement.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The tokenizer, to encode prompts with.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Changes how the tokens of later texts are chosen.
    pub fn set_sampler(&mut self, sampler: Sampler) {
        self.sampler = sampler;
    }

    /// Writes the last prompt and its answer to a file, as [`Session::save`] does.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<Saved> {
        self.session.save(self.sequence, path)
    }

    /// Reads a saved sequence for the next prompt to reuse, as [`Session::restore`] does.
    pub fn restore(&mut self, path: impl AsRef<Path>) -> Result<Saved> {
        self.session.restore(self.sequence, path)
    }

    /// Computes a chat template's prompt, and starts a text of its own.
    pub fn reply(&mut self, prompt: &[u32], max_tokens: Option<usize>) -> Result<Generation<'_>> {
        self.start(prompt, max_tokens, StreamDecoder::new(&self.tokenizer))
    }

    /// Computes a plain prompt, and starts the text that continues it.
    pub fn complete(
        &mut self,
        prompt: &[u32],
        max_tokens: Option<usize>,
    ) -> Result<Generation<'_>> {
        self.start(prompt, max_tokens, StreamDecoder::continuing(&self.tokenizer))
    }

    fn start(
        &mut self,
        prompt: &[u32],
        max_tokens: Option<usize>,
        decoder: StreamDecoder,
    ) -> Result<Generation<'_>> {
        require!(!prompt.is_empty(), "the prompt is empty: give the model some text to continue");
        let started = Instant::now();
        let reused_tokens = self.session.reuse_prefix(self.sequence, prompt)?;
        self.session.feed(self.sequence, &prompt[reused_tokens..])?;
        let summary = Summary {
            prompt_tokens: prompt.len(),
            reused_tokens,
            prompt_time: started.elapsed(),
            ..Summary::default()
        };
        let (last_token, transcript) = (None, None);
        Ok(Generation { generator: self, decoder, max_tokens, last_token, summary, transcript })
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
    /// The passes through the model after the prompt, whose own logits give the first token.
    pub decode_steps: usize,
    /// The time of those passes and of sampling, without the caller's own.
    pub decode_time: Duration,
    /// Why the text ended, once it has.
    pub stop: Option<Stop>,
}

/// A text that is being generated. Drop it to stop early.
#[derive(Debug)]
pub struct Generation<'a> {
    generator: &'a mut Generator,
    decoder: StreamDecoder,
    max_tokens: Option<usize>,
    /// Sampled, but not in the cache until the token after it is wanted.
    last_token: Option<u32>,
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
        let started = Instant::now();
        let next = self.next_token()?;
        self.summary.decode_time += started.elapsed();
        let text = match next {
            Ok(token) => Some(self.decoder.push(token)),
            Err(stop) => {
                self.summary.stop = Some(stop);
                Some(self.decoder.finish()).filter(|rest| !rest.is_empty())
            }
        };
        if let Some(transcript) = &mut self.transcript {
            transcript.extend(text);
        }
        Ok(text)
    }

    /// The counts and times so far.
    pub fn summary(&self) -> Summary {
        self.summary
    }

    /// Writes the prompt and the text so far to a file, as [`Session::save`] does.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<Saved> {
        self.generator.save(path)
    }

    fn next_token(&mut self) -> Result<Result<u32, Stop>> {
        let Generator { session, sequence, tokenizer, sampler } = self.generator;
        if self.max_tokens == Some(self.summary.generated_tokens) {
            return Ok(Err(Stop::MaxTokens));
        }
        if let Some(token) = self.last_token {
            // After a failed step the sequence may have lost tokens, and must not go on without them.
            let expected = self.summary.prompt_tokens + self.summary.decode_steps;
            require!(session.tokens(*sequence)?.len() == expected, "this text has already failed");
            if expected == session.context() {
                return Ok(Err(Stop::ContextFull));
            }
            session.feed(*sequence, &[token])?;
            self.last_token = None;
            self.summary.decode_steps += 1;
        }
        let logits = session.logits().next().unwrap_or_default();
        let token = sampler.sample(logits, session.tokens(*sequence)?)?;
        if tokenizer.is_end_of_generation(token) {
            return Ok(Err(Stop::End));
        }
        self.last_token = Some(token);
        self.summary.generated_tokens += 1;
        Ok(Ok(token))
    }
}
