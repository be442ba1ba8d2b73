//! One request's way from logits to text. It knows nothing of the cache.

use std::time::Duration;

use kvern_model::StreamDecoder;

use super::stop_strings::StopStrings;
use super::{Constraint, Outcome, Request, Token};
use crate::logits::Row;
use crate::{Error, Result, Sampler, Stop, Summary, Tokenizer};

pub(super) struct Job {
    pub summary: Summary,
    max_tokens: Option<usize>,
    alternatives: Option<usize>,
    sampler: Sampler,
    constraint: Option<Box<dyn Constraint>>,
    /// The logits that the constraint has masked.
    restricted: Vec<f32>,
    decoder: StreamDecoder,
    stop_strings: StopStrings,
}

impl Job {
    /// Takes the request's stop strings and its constraint.
    pub fn new(request: &mut Request, mut sampler: Sampler, tokenizer: &Tokenizer) -> Result<Self> {
        sampler.ban(tokenizer.suppressed_tokens());
        let decoder = if request.is_reply { StreamDecoder::new } else { StreamDecoder::continuing };
        let prompt_tokens = request.prompt.len();
        Ok(Self {
            summary: Summary { prompt_tokens, reused_tokens: prompt_tokens, ..Summary::default() },
            max_tokens: request.max_tokens,
            alternatives: request.alternatives,
            sampler,
            constraint: request.constraint.take(),
            restricted: Vec::new(),
            decoder: decoder(tokenizer),
            stop_strings: StopStrings::new(std::mem::take(&mut request.stop))?,
        })
    }

    /// Records that a step has computed `count` tokens, `elapsed` after the request started.
    pub fn record_step(&mut self, count: usize, elapsed: Duration) {
        let summary = &mut self.summary;
        if summary.generated_tokens == 0 {
            summary.reused_tokens = summary.reused_tokens.saturating_sub(count);
            summary.prompt_time = elapsed;
        }
        summary.decode_time = elapsed.saturating_sub(summary.prompt_time);
        summary.decode_steps = summary.generated_tokens;
    }

    /// Adds the next token to `tokens`, if the text goes on. [`Summary::stop`] is set once it has ended.
    pub fn next_token(
        &mut self,
        row: &mut Row<'_>,
        tokens: &mut Vec<u32>,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Option<Token>> {
        if self.max_tokens == Some(0) {
            self.summary.stop = Some(Stop::MaxTokens);
            return Ok(None);
        }
        let id = self.sample(row, tokens)?;
        if tokenizer.is_end_of_generation(id) {
            self.summary.stop = Some(Stop::End);
            return Ok(None);
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(id).map_err(Error::Invalid)?;
        }
        tokens.push(id);
        self.summary.generated_tokens += 1;
        let text = self.stop_strings.push(self.decoder.push(id));
        self.summary.stop = if self.stop_strings.found.is_some() {
            Some(Stop::StopString)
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
            log_probability,
            alternatives: alternatives.unwrap_or_default(),
        }))
    }

    fn sample(&mut self, row: &mut Row<'_>, history: &[u32]) -> Result<u32> {
        if let Some(constraint) = &mut self.constraint {
            row.whole()?.clone_into(&mut self.restricted);
            constraint.restrict(&mut self.restricted).map_err(Error::Invalid)?;
            return self.sampler.sample(&self.restricted, history);
        }
        match self.sampler.sample_shortlist(row.shortlist, history) {
            Some(token) => Ok(token),
            None => self.sampler.sample(row.whole()?, history),
        }
    }

    pub fn finish(mut self, slot: usize) -> Outcome {
        let text = match self.stop_strings.found {
            Some(_) => String::new(),
            None => self.stop_strings.finish() + self.decoder.finish(),
        };
        Outcome { summary: self.summary, text, stop_string: self.stop_strings.found, slot }
    }
}
