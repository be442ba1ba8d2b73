//! One request on its way, from logits to events. It knows nothing of the cache, so it can give up
//! its pages and go on later.

use std::time::Instant;

use kvern_model::StreamDecoder;

use super::stop_strings::StopStrings;
use super::{Constraint, Outcome, Request, RequestId, Token};
use crate::sampler::log_probabilities;
use crate::{Error, Result, Sampler, Stop, Summary, Tokenizer};

pub(super) struct Job {
    pub id: RequestId,
    /// The prompt and what has been generated. The cache must hold all of it before the next token.
    pub tokens: Vec<u32>,
    pub reuse: bool,
    pub slot: Option<usize>,
    /// The positions still to be passed at which to pin a checkpoint, in ascending order.
    pub anchors: Vec<usize>,
    pub summary: Summary,
    /// When it first had a slot.
    pub started: Option<Instant>,
    max_tokens: Option<usize>,
    alternatives: Option<usize>,
    sampler: Sampler,
    constraint: Option<Box<dyn Constraint>>,
    restricted: Vec<f32>,
    decoder: StreamDecoder,
    stop_strings: StopStrings,
}

impl Job {
    pub fn new(id: RequestId, request: Request, tokenizer: &Tokenizer) -> Result<Self> {
        let Request { prompt, reuse, slot, max_tokens, alternatives, constraint, .. } = request;
        let decoder = if request.is_reply { StreamDecoder::new } else { StreamDecoder::continuing };
        let prompt_tokens = prompt.len();
        Ok(Self {
            id,
            tokens: prompt,
            reuse,
            slot,
            anchors: Vec::new(),
            summary: Summary { prompt_tokens, reused_tokens: prompt_tokens, ..Summary::default() },
            started: None,
            max_tokens,
            alternatives,
            sampler: Sampler::new(request.sampler)?,
            constraint,
            restricted: Vec::new(),
            decoder: decoder(tokenizer),
            stop_strings: StopStrings::new(request.stop)?,
        })
    }

    /// Records that a step took `count` of its tokens.
    pub fn count_computed(&mut self, count: usize) {
        if self.summary.generated_tokens == 0 {
            self.summary.reused_tokens = self.summary.reused_tokens.saturating_sub(count);
        }
    }

    /// Chooses the next token, if the text goes on. [`Summary::stop`] is set once it has ended.
    pub fn advance(
        &mut self,
        logits: &[f32],
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Option<Token>> {
        let elapsed = self.started.map(|started| started.elapsed()).unwrap_or_default();
        if self.summary.generated_tokens == 0 {
            self.summary.prompt_time = elapsed;
        }
        self.summary.decode_time = elapsed.saturating_sub(self.summary.prompt_time);
        self.summary.decode_steps = self.summary.generated_tokens;
        if self.max_tokens == Some(0) {
            self.summary.stop = Some(Stop::MaxTokens);
            return Ok(None);
        }
        let Some(id) = self.sample(logits, tokenizer)? else {
            self.summary.stop = Some(Stop::End);
            return Ok(None);
        };
        self.tokens.push(id);
        self.summary.generated_tokens += 1;
        let text = self.stop_strings.push(self.decoder.push(id));
        self.summary.stop = if self.stop_strings.found.is_some() {
            Some(Stop::StopString)
        } else if self.max_tokens == Some(self.summary.generated_tokens) {
            Some(Stop::MaxTokens)
        } else {
            (self.tokens.len() > context).then_some(Stop::ContextFull)
        };
        let (log_probability, alternatives) =
            self.alternatives.map(|count| log_probabilities(logits, id, count)).unzip();
        Ok(Some(Token {
            id,
            text,
            log_probability,
            alternatives: alternatives.unwrap_or_default(),
        }))
    }

    /// `None` for a token that ends the text.
    fn sample(&mut self, logits: &[f32], tokenizer: &Tokenizer) -> Result<Option<u32>> {
        if let Some(constraint) = &mut self.constraint {
            logits.clone_into(&mut self.restricted);
            constraint.restrict(&mut self.restricted).map_err(Error::Invalid)?;
        }
        let logits = if self.constraint.is_some() { &self.restricted } else { logits };
        let id = self.sampler.sample(logits, &self.tokens)?;
        if tokenizer.is_end_of_generation(id) {
            return Ok(None);
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(id).map_err(Error::Invalid)?;
        }
        Ok(Some(id))
    }

    pub fn finish(mut self, slot: usize) -> Outcome {
        let text = match self.stop_strings.found {
            Some(_) => String::new(),
            None => self.stop_strings.finish() + self.decoder.finish(),
        };
        Outcome { summary: self.summary, text, stop_string: self.stop_strings.found, slot }
    }
}
