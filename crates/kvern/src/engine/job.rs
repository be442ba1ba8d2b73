//! One request's way from logits to text. It knows nothing of the cache.

use std::time::Duration;

use kvern_model::StreamDecoder;

use super::lines::LineLimits;
use super::prompt_outputs::PromptOutputs;
use super::scheduler::Task;
use super::stop_strings::StopStrings;
use super::{Constraint, Outcome, Progress, Request, Token};
use crate::drafts::Guesses;
use crate::logits::Row;
use crate::{Error, Result, Sampler, Stop, Summary, Tokenizer};

pub(super) struct Job {
    pub summary: Summary,
    pub prompt_outputs: PromptOutputs,
    pub guesses: Guesses,
    /// How much of the prompt has been computed for it. `None` until it starts.
    computed: Option<usize>,
    reports_progress: bool,
    max_tokens: Option<usize>,
    alternatives: Option<usize>,
    sampler: Sampler,
    constraint: Option<Box<dyn Constraint>>,
    /// The logits that the constraint has masked.
    restricted: Vec<f32>,
    /// The tokens of the shortlist that it rules out.
    ruled_out: Vec<u32>,
    decoder: StreamDecoder,
    line_limits: LineLimits,
    stop_strings: StopStrings,
}

impl Task<Job> {
    /// Records that a step has computed `count` more of its tokens.
    pub fn record_step(&mut self, count: usize) {
        self.job
            .record_step(count, self.started.map(|started| started.elapsed()).unwrap_or_default());
    }
}

impl Job {
    /// Takes the request's stop strings and its constraint.
    pub fn new(request: &mut Request, mut sampler: Sampler, tokenizer: &Tokenizer) -> Result<Self> {
        sampler.set_tokenizer(tokenizer);
        let decoder = if request.is_reply { StreamDecoder::new } else { StreamDecoder::continuing };
        let prompt_tokens = request.prompt.len();
        Ok(Self {
            summary: Summary { prompt_tokens, reused_tokens: prompt_tokens, ..Summary::default() },
            prompt_outputs: PromptOutputs::of(request),
            guesses: Guesses::default(),
            computed: None,
            reports_progress: request.reports_progress,
            max_tokens: request.max_tokens,
            alternatives: request.alternatives,
            sampler,
            constraint: request.constraint.take(),
            restricted: Vec::new(),
            ruled_out: Vec::new(),
            decoder: decoder(tokenizer),
            line_limits: LineLimits::new(request.time_limit, request.min_indent),
            stop_strings: StopStrings::new(std::mem::take(&mut request.stop))?,
        })
    }

    pub fn remaining_tokens(&self) -> Option<usize> {
        self.max_tokens.map(|most| most - self.summary.generated_tokens)
    }

    /// Records that a step starts at `position`. For the first, any progress to report.
    pub fn record_launch(&mut self, position: usize) -> Option<Progress> {
        let is_first = self.computed.is_none();
        self.computed.get_or_insert(0);
        self.progress(position).filter(|_| is_first)
    }

    /// Where the request asks for it, while it has no token yet: the progress up to `position`.
    pub fn progress(&self, position: usize) -> Option<Progress> {
        let Summary { prompt_tokens, prompt_time: time, generated_tokens, .. } = self.summary;
        let reused_tokens = position.saturating_sub(self.computed?);
        let progress = Progress { prompt_tokens, reused_tokens, done_tokens: position, time };
        (self.reports_progress && generated_tokens == 0).then_some(progress)
    }

    /// Records that a step has computed `count` tokens, `elapsed` after the request started.
    fn record_step(&mut self, count: usize, elapsed: Duration) {
        let summary = &mut self.summary;
        if summary.generated_tokens == 0 {
            *self.computed.get_or_insert(0) += count;
            summary.reused_tokens = summary.reused_tokens.saturating_sub(count);
            summary.prompt_time = elapsed;
        }
        summary.decode_time = elapsed.saturating_sub(summary.prompt_time);
        summary.decode_steps = summary.generated_tokens;
    }

    /// Adds the next token to `tokens`, if the text goes on. [`Summary::stop`] is set once it has ended.
    /// A benchmark may have a token `pretended`, which is then taken in place of the sampled one.
    pub fn next_token(
        &mut self,
        row: &mut Row<'_>,
        pretended: Option<u32>,
        tokens: &mut Vec<u32>,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Option<Token>> {
        if self.max_tokens == Some(0) {
            self.summary.stop = Some(Stop::MaxTokens);
            return Ok(None);
        }
        let sampled = self.sample(row, tokens)?;
        let may_pretend =
            |&id: &u32| self.constraint.is_none() && !tokenizer.is_end_of_generation(id);
        let id = pretended.filter(may_pretend).unwrap_or(sampled);
        if tokenizer.is_end_of_generation(id) {
            self.summary.stop = Some(Stop::End);
            return Ok(None);
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(id).map_err(Error::Invalid)?;
        }
        tokens.push(id);
        self.summary.generated_tokens += 1;
        let mut piece = self.decoder.push(id);
        let line_stop =
            self.line_limits.push(piece, self.summary.decode_time).map(|(kept, stop)| {
                piece = &piece[..kept];
                stop
            });
        let (text, controls) = match tokenizer.is_control(id) {
            true => self
                .stop_strings
                .push_control(id, &String::from_utf8_lossy(tokenizer.token_bytes(id))),
            false => self.stop_strings.push(piece),
        };
        self.summary.stop = if self.stop_strings.found.is_some() {
            Some(Stop::StopString)
        } else if line_stop.is_some() {
            line_stop
        } else if self.max_tokens == Some(self.summary.generated_tokens) {
            Some(Stop::MaxTokens)
        } else {
            (tokens.len() > context).then_some(Stop::ContextFull)
        };
        let probabilities = self.alternatives.map(|count| row.log_probabilities(id, count));
        let (log_probability, alternatives) = probabilities.transpose()?.unzip();
        Ok(Some(Token {
            id,
            text,
            controls,
            log_probability,
            alternatives: alternatives.unwrap_or_default(),
        }))
    }

    fn sample(&mut self, row: &mut Row<'_>, history: &[u32]) -> Result<u32> {
        let Some(constraint) = self.constraint.as_mut().filter(|it| !it.is_free()) else {
            return match self.sampler.sample_shortlist(row.shortlist, history, None) {
                Some(token) => Ok(token),
                None => self.sampler.sample(row.whole()?, history),
            };
        };
        self.ruled_out.clear();
        let mut can_tell = true;
        for candidate in row.shortlist.candidates() {
            let is_allowed = constraint.allows(candidate.token).map_err(Error::Invalid)?;
            can_tell &= is_allowed.is_some();
            self.ruled_out.extend((is_allowed == Some(false)).then_some(candidate.token));
        }
        let ruled_out = Some(&self.ruled_out[..]);
        if can_tell
            && let Some(token) = self.sampler.sample_shortlist(row.shortlist, history, ruled_out)
        {
            return Ok(token);
        }
        row.whole()?.clone_into(&mut self.restricted);
        constraint.restrict(&mut self.restricted).map_err(Error::Invalid)?;
        self.sampler.sample(&self.restricted, history)
    }

    pub fn finish(mut self, slot: usize) -> Outcome {
        let (mut text, controls) = self.stop_strings.finish();
        if self.stop_strings.found.is_none() {
            text += self.decoder.finish();
        }
        Outcome {
            summary: self.summary,
            text,
            controls,
            embedding: self.prompt_outputs.into_embedding(),
            stop_string: self.stop_strings.found,
            slot,
        }
    }
}
