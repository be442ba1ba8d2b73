//! DRY, "don't repeat yourself": a penalty on each token that would make a repetition longer.

use super::SamplerOptions;
use crate::Tokenizer;

/// The tokens that would, and how long each one's repetition is so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Repetitions {
    found: Vec<(u32, usize)>,
    /// For each distance back, how many tokens there equal the last ones.
    lengths: Vec<usize>,
    /// The text of the last tokens, backwards.
    text: Vec<u8>,
}

impl Repetitions {
    /// Takes time in proportion to the tokens that are searched.
    pub fn find(
        &mut self,
        options: &SamplerOptions,
        history: &[u32],
        tokenizer: Option<&Tokenizer>,
    ) {
        self.found.clear();
        if options.dry_multiplier == 0.0 || options.dry_base < 1.0 {
            return;
        }
        let recent = &history[history.len().saturating_sub(options.dry_last_n)..];
        self.match_ends(recent);
        let breakers = &options.dry_sequence_breakers;
        let longest = self.lengths.iter().copied().max().unwrap_or(0);
        let last = &recent[recent.len() - longest..];
        let unbroken =
            tokenizer.map_or(longest, |tokenizer| self.unbroken(last, breakers, tokenizer));

        for (distance, &length) in self.lengths.iter().enumerate().skip(1) {
            let (token, length) = (recent[recent.len() - distance], length.min(unbroken));
            let is_breaker = |tokenizer: &Tokenizer| {
                let text = String::from_utf8_lossy(tokenizer.token_bytes(token));
                breakers.iter().any(|breaker| !breaker.is_empty() && text.contains(breaker))
            };
            if length >= options.dry_allowed_length && !tokenizer.is_some_and(is_breaker) {
                self.found.push((token, length));
            }
        }
        self.found.sort_unstable_by(|a, b| b.cmp(a));
        self.found.dedup_by_key(|(token, _)| *token);
    }

    /// Fills `lengths` by the Z algorithm, on the tokens read backwards.
    fn match_ends(&mut self, tokens: &[u32]) {
        let count = tokens.len();
        let back = |distance: usize| tokens[count - 1 - distance];
        self.lengths.clear();
        self.lengths.resize(count, 0);
        // The match that reaches furthest so far.
        let (mut start, mut end) = (0, 0);
        for distance in 1..count {
            let mut length =
                if distance < end { self.lengths[distance - start].min(end - distance) } else { 0 };
            while distance + length < count && back(length) == back(distance + length) {
                length += 1;
            }
            self.lengths[distance] = length;
            if distance + length > end {
                (start, end) = (distance, distance + length);
            }
        }
    }

    /// How many of the last tokens come after the last breaker.
    fn unbroken(&mut self, tokens: &[u32], breakers: &[String], tokenizer: &Tokenizer) -> usize {
        self.text.clear();
        let mut ends = Vec::new();
        for &token in tokens.iter().rev() {
            for &byte in tokenizer.token_bytes(token).iter().rev() {
                self.text.push(byte);
                let starts_here = |breaker: &&String| {
                    !breaker.is_empty()
                        && breaker.bytes().eq(self.text.iter().rev().take(breaker.len()).copied())
                };
                if let Some(breaker) = breakers.iter().find(starts_here) {
                    return ends.partition_point(|&end| end <= self.text.len() - breaker.len());
                }
            }
            ends.push(self.text.len());
        }
        tokens.len()
    }

    pub fn len(&self) -> usize {
        self.found.len()
    }

    /// Each token, and what to take from its logit.
    pub fn penalties(&self, options: &SamplerOptions) -> impl Iterator<Item = (u32, f32)> {
        self.found.iter().map(|&(token, length)| {
            let growth = options.dry_base.powf((length - options.dry_allowed_length) as f32);
            // It stays finite, so that a token remains if all others are ruled out.
            (token, (options.dry_multiplier * growth).min(1e30))
        })
    }
}
