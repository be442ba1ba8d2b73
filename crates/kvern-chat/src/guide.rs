//! Says which tokens may come next, as a text is generated.
//!
//! A grammar costs time for each token, so in a chat it is in force only where it must be: never in
//! the thinking, and for optional tools only from the opener of a call to its end. The guide has a
//! parser of its own to tell where the model is.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use kvern::Constraint;
use kvern::model::{EncodeOptions, StreamDecoder};
use llguidance::Matcher;

use crate::dialect::Dialect;
use crate::grammar::{Vocabulary, describe};
use crate::{Prompt, ReplyParser};

/// Holds one text to its [`Rules`](crate::Rules). An error ends the text, for that reason.
#[derive(Clone)]
pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    /// The grammar at its start.
    grammar: Option<Matcher>,
    /// The grammar where the text is, while it is in force.
    matcher: Option<Matcher>,
    /// The markers that this text's parser does not read, and so would not see.
    unread_markers: Vec<u32>,
    follower: Option<Follower>,
}

/// Follows a chat's reply.
#[derive(Clone, Debug)]
pub(crate) struct Follower {
    dialect: Arc<Dialect>,
    parser: ReplyParser,
    decoder: StreamDecoder,
    /// The reply so far, as the parser has had it.
    text: String,
    /// Whether the grammar is for the whole answer, and not only for a call that has begun.
    holds_answer: bool,
    is_parallel: bool,
    /// The opener of a call, where none may be made.
    banned: Option<u32>,
    /// How many more tokens the model may think for.
    thinking_left: Option<usize>,
    /// The tokens that end the thinking, of which the first must come next.
    forced: VecDeque<u32>,
}

impl Follower {
    pub fn new(prompt: &Prompt, holds_answer: bool) -> Self {
        let opener = prompt.tokenizer.special_token(prompt.dialect.calls.usual_opener());
        let decoder =
            if prompt.starts_a_text() { StreamDecoder::new } else { StreamDecoder::continuing };
        Self {
            dialect: Arc::clone(&prompt.dialect),
            parser: prompt.parser(),
            decoder: decoder(&prompt.tokenizer),
            text: String::new(),
            holds_answer,
            is_parallel: prompt.callable.as_ref().is_none_or(|callable| callable.is_parallel),
            banned: opener.filter(|_| prompt.forbids_calls),
            thinking_left: prompt.thinking_budget,
            forced: VecDeque::new(),
        }
    }

    pub fn holds_answer(&self) -> bool {
        self.holds_answer
    }

    fn has_made_its_only_call(&self) -> bool {
        !self.is_parallel && self.parser.has_called() && self.parser.call_start().is_none()
    }
}

impl Guide {
    pub(crate) fn new(
        vocabulary: Arc<Vocabulary>,
        grammar: Option<Matcher>,
        follower: Option<Follower>,
    ) -> Self {
        let is_unread = |&&id: &&u32| {
            let name = vocabulary.tokenizer.token_bytes(id);
            follower.as_ref().is_none_or(|follower| !follower.dialect.has_marker(name))
        };
        let unread_markers = vocabulary.markers.iter().filter(is_unread).copied().collect();
        let is_in_force =
            follower.as_ref().is_none_or(|it| it.holds_answer && !it.parser.is_thinking());
        let matcher = grammar.clone().filter(|_| is_in_force);
        let mut guide = Self { vocabulary, grammar, matcher, unread_markers, follower };
        guide.end_long_thinking();
        guide
    }

    fn is_allowed(&mut self, token: u32) -> Result<bool, String> {
        let is_end = self.vocabulary.tokenizer.is_end_of_generation(token);
        if let Some(matcher) = &mut self.matcher {
            let is_word =
                !self.vocabulary.word(token).is_empty() && !self.unread_markers.contains(&token);
            let is_allowed = match (is_end, matcher.is_stopped()) {
                (_, true) => Ok(is_end),
                (true, false) => matcher.is_accepting(),
                (false, false) if is_word => {
                    matcher.validate_tokens(&[token]).map(|count| count == 1)
                }
                (false, false) => Ok(false),
            };
            return is_allowed.map_err(|error| describe(&error));
        }
        Ok(match &self.follower {
            None => true,
            Some(it) if it.has_made_its_only_call() => is_end,
            Some(it) => match it.forced.front() {
                Some(&forced) => token == forced,
                // The answer that is asked for has yet to come.
                None => Some(token) != it.banned && !(is_end && it.holds_answer),
            },
        })
    }

    fn end_long_thinking(&mut self) {
        let Some(follower) = &mut self.follower else { return };
        if !follower.parser.is_thinking() {
            follower.forced.clear();
        } else if follower.thinking_left == Some(0) && follower.forced.is_empty() {
            let thinking = follower.dialect.thinking;
            let options = EncodeOptions::default().parse_special(true);
            let text = [thinking.padding, thinking.close].concat();
            follower.forced = self.vocabulary.tokenizer.encode(&text, options).into();
        }
    }
}

impl Constraint for Guide {
    fn is_free(&self) -> bool {
        self.matcher.is_none()
            && self.follower.as_ref().is_none_or(|it| {
                it.forced.is_empty()
                    && !it.holds_answer
                    && it.banned.is_none()
                    && !it.has_made_its_only_call()
            })
    }

    fn allows(&mut self, token: u32) -> Result<Option<bool>, String> {
        self.is_allowed(token).map(Some)
    }

    fn restrict(&mut self, logits: &mut [f32]) -> Result<(), String> {
        let Some(matcher) = &mut self.matcher else {
            for (token, logit) in (0..).zip(logits) {
                *logit = if self.is_allowed(token)? { *logit } else { f32::NEG_INFINITY };
            }
            return Ok(());
        };
        let mut allowed = matcher.compute_mask_or_eos().map_err(|error| describe(&error))?;
        self.unread_markers.iter().for_each(|&marker| allowed.disallow_token(marker));
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        if let Some(matcher) = self.matcher.as_mut().filter(|matcher| !matcher.is_stopped()) {
            matcher.consume_token(token).map_err(|error| describe(&error))?;
        }
        let Some(follower) = &mut self.follower else { return Ok(()) };
        follower.forced.pop_front();
        let (thinking_end, call_start) =
            (follower.parser.thinking_end(), follower.parser.call_start());
        if follower.parser.is_thinking() {
            follower.thinking_left = follower.thinking_left.map(|left| left.saturating_sub(1));
        }
        let controls = self.vocabulary.tokenizer.is_control(token).then_some((0, token));
        let text = follower.parser.spell(follower.decoder.push(token), controls.as_slice());
        follower.parser.push(&text);
        follower.text += &text;

        let parser = &follower.parser;
        let thinking = follower.dialect.thinking;
        match (parser.thinking_end(), parser.call_start()) {
            _ if parser.is_thinking() => self.matcher = None,
            (Some(end), _) if follower.holds_answer && Some(end) != thinking_end => {
                let so_far = [thinking.open, thinking.close, &follower.text[end..]].concat();
                self.matcher = after(&self.grammar, &so_far).map(|(matcher, _)| matcher);
            }
            (_, start) if !follower.holds_answer && start != call_start => {
                let resumed = start.and_then(|start| after(&self.grammar, &follower.text[start..]));
                // The token that ended an opener may have gone on with what is no call.
                self.matcher = resumed.and_then(|(matcher, fits)| fits.then_some(matcher));
            }
            _ => {}
        }
        self.end_long_thinking();
        Ok(())
    }
}

/// A grammar that has taken as much of `text` as fits it, and whether that was all.
fn after(grammar: &Option<Matcher>, text: &str) -> Option<(Matcher, bool)> {
    let mut matcher = grammar.clone()?;
    let tokens = matcher.tok_env().ok()?.tok_trie().greedy_tokenize(text.as_bytes());
    let taken = matcher.try_consume_tokens(&tokens).ok()?;
    Some((matcher, taken == tokens.len()))
}

impl fmt::Debug for Guide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guide").field("is_free", &self.is_free()).finish_non_exhaustive()
    }
}
