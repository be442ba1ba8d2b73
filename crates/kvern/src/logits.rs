//! A row of logits that stays on its device. The host gets a shortlist of the likeliest tokens,
//! and fetches the whole row only where that cannot give the exact answer.

use kvern_ops::{BufferId, Candidate, Executor, TopK};

use crate::Result;

/// How many tokens a shortlist has.
pub(crate) fn shortlist_len(vocab_size: usize) -> usize {
    vocab_size.min(TopK::MAX_COUNT)
}

/// A row of [`TopK`]'s output.
#[derive(Clone, Copy)]
pub(crate) struct Shortlist<'a> {
    pub values: &'a [f32],
    pub vocab_size: usize,
}

impl Shortlist<'_> {
    pub fn len(&self) -> usize {
        self.values.len() / 2
    }

    /// Likeliest first.
    pub fn candidates(&self) -> impl DoubleEndedIterator<Item = Candidate> {
        let (logits, tokens) = self.values.split_at(self.len());
        logits.iter().zip(tokens).map(|(&logit, &token)| Candidate { token: token as u32, logit })
    }

    /// The sum of `exp(logit - highest)` over the whole vocabulary.
    pub fn softmax_sum(&self) -> f32 {
        self.values[2 * self.len()]
    }

    /// Whether every logit of the row is. Nothing else means anything otherwise.
    pub fn is_finite(&self) -> bool {
        self.softmax_sum() > 0.0
    }
}

/// One output of the step that has just been collected.
pub(crate) struct Row<'a> {
    pub shortlist: Shortlist<'a>,
    pub executor: &'a mut dyn Executor,
    pub buffer: BufferId,
    pub index: usize,
    /// Empty until the row is fetched.
    pub fetched: &'a mut Vec<f32>,
}

impl Row<'_> {
    /// A logit for each token of the vocabulary.
    pub fn whole(&mut self) -> Result<&[f32]> {
        if self.fetched.is_empty() {
            self.fetched.resize(self.shortlist.vocab_size, 0.0);
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(self.fetched);
            let outcome = self.executor.read_at(self.buffer, self.index * bytes.len(), bytes);
            outcome.inspect_err(|_| self.fetched.clear())?;
        }
        Ok(self.fetched)
    }

    /// The natural logarithm of the probability of `token`, and the `count` likeliest tokens with theirs.
    pub fn log_probabilities(
        &mut self,
        token: u32,
        count: usize,
    ) -> Result<(f32, Vec<(u32, f32)>)> {
        let shortlist = self.shortlist;
        let mut likeliest = Vec::from_iter(shortlist.candidates());
        let highest = likeliest[0].logit;
        let logit = match likeliest.iter().find(|found| found.token == token) {
            Some(found) => found.logit,
            None => self.whole()?[token as usize],
        };
        if count > likeliest.len() {
            Candidate::keep_likeliest(
                self.whole()?,
                count.min(shortlist.vocab_size),
                &mut likeliest,
            );
        }
        let log_sum = shortlist.softmax_sum().ln();
        let log_probability = |logit: f32| logit - highest - log_sum;
        let alternatives = likeliest.iter().take(count);
        let alternatives = alternatives.map(|found| (found.token, log_probability(found.logit)));
        Ok((log_probability(logit), alternatives.collect()))
    }
}
