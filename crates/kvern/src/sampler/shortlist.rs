//! Sampling from the likeliest tokens alone, where that gives what the whole row would.

use kvern_ops::Candidate;

use super::{Cutoffs, Sampler, adjust, total_odds};
use crate::logits::Shortlist;

impl Sampler {
    /// The token that [`Self::sample`] would choose. `None`, with no draw made, if it could be one
    /// that is not on the shortlist, or depends on such tokens' adjusted logits. `ruled_out` are
    /// those on it that a constraint forbids, if there is one.
    pub(crate) fn sample_shortlist(
        &mut self,
        shortlist: Shortlist<'_>,
        history: &[u32],
        ruled_out: Option<&[u32]>,
    ) -> Option<u32> {
        let Self { options, random, tokenizer, scratch, candidates, .. } = self;
        candidates.clear();
        candidates.extend(shortlist.candidates());
        // Every other token ranks after this one, and its adjustments can only lower it.
        let boundary = *candidates.last()?;
        if let Some(tokens) = ruled_out {
            candidates.retain(|candidate| !tokens.contains(&candidate.token));
        }
        if options.adjusts_logits() {
            scratch.repetitions.find(options, history, tokenizer.as_ref());
            if !adjust::some_tokens(options, candidates, history, scratch) {
                return None;
            }
            candidates.retain(|candidate| candidate.by_rank(&boundary).is_le());
            candidates.sort_unstable_by(Candidate::by_rank);
        }
        let best = *candidates.first()?;
        if options.is_greedy() {
            return Some(best.token);
        }

        let vocab_size = shortlist.vocab_size;
        let cutoffs = if let Some(count) = options.kept_by_top_k(vocab_size) {
            if candidates.len() < count {
                return None;
            }
            candidates.truncate(count);
            Cutoffs::among(options, candidates, vocab_size)
        } else {
            // The device's sum is over the logits as they came.
            let is_adjusted = options.adjusts_logits() || ruled_out.is_some();
            if options.top_p < 1.0 && is_adjusted || options.typical_p < 1.0 {
                return None;
            }
            let cutoffs =
                Cutoffs::new(options, best, vocab_size, || shortlist.softmax_sum().into());
            if cutoffs.floor <= boundary.logit && total_odds(best, candidates) < cutoffs.nucleus {
                return None;
            }
            candidates.sort_unstable_by_key(|candidate| candidate.token);
            cutoffs
        };
        Some(cutoffs.draw(candidates, options, tokenizer.as_ref(), random))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SamplerOptions;

    const VOCABULARY: usize = 1000;

    fn shortlist_of(logits: &[f32]) -> Vec<f32> {
        let mut likeliest = Vec::new();
        Candidate::keep_likeliest(logits, 128, &mut likeliest);
        let sum: f64 = logits.iter().map(|&logit| super::super::odds(likeliest[0], logit)).sum();
        let tokens = likeliest.iter().map(|found| found.token as f32);
        likeliest.iter().map(|found| found.logit).chain(tokens).chain([sum as f32]).collect()
    }

    /// In how many of 200 draws the shortlist was enough. Each must be the whole row's choice.
    fn sufficient(change: impl Fn(&mut SamplerOptions)) -> usize {
        let mut options = SamplerOptions { seed: Some(1), ..SamplerOptions::default() };
        change(&mut options);
        let mut whole = Sampler::new(options).unwrap();
        let mut short = whole.clone();
        let mut random = fastrand::Rng::with_seed(0);
        let mut history = Vec::new();
        let mut count = 0;
        for _ in 0..200 {
            // Low ids are likelier, so that they repeat, and rounding makes many ties.
            let logit = |token| (16.0 * random.f32()).round() / 4.0 - token as f32 / 16.0 + 8.0;
            let logits = Vec::from_iter((0..VOCABULARY).map(logit));
            let values = shortlist_of(&logits);
            let found = short.sample_shortlist(
                Shortlist { values: &values, vocab_size: VOCABULARY },
                &history,
                None,
            );
            count += usize::from(found.is_some());
            let found = found.unwrap_or_else(|| short.sample(&logits, &history).unwrap());
            assert_eq!(found, whole.sample(&logits, &history).unwrap());
            history.push(found);
        }
        count
    }

    #[test]
    fn the_usual_settings_need_only_the_shortlist() {
        assert_eq!(sufficient(|_| {}), 200);
        assert_eq!(sufficient(|it| it.temperature = 0.0), 200);
        assert_eq!(sufficient(|it| it.top_p = 1.0), 200);
        assert_eq!(sufficient(|it| it.top_k = 0), 200);
        assert_eq!(sufficient(|it| (it.top_k, it.top_p) = (0, 1.0)), 200);
        assert_eq!(sufficient(|it| (it.top_k, it.min_p) = (0, 0.0)), 200);
        assert_eq!(sufficient(|it| it.banned = vec![0, 1, 2, 999]), 200);
        assert_eq!(
            sufficient(|it| it.bias = vec![(30, 3.0), (30, 1.0), (2, -9.0), (900, -1.0)]),
            200
        );
        assert_eq!(sufficient(|it| (it.repeat_penalty, it.frequency_penalty) = (1.3, 0.5)), 200);
        assert_eq!(sufficient(|it| (it.dry_multiplier, it.dry_allowed_length) = (0.8, 1)), 200);
        assert_eq!(sufficient(|it| (it.typical_p, it.xtc_probability) = (0.5, 0.5)), 200);
    }

    #[test]
    fn the_whole_row_is_asked_for_where_other_tokens_can_matter() {
        assert_eq!(sufficient(|it| it.top_k = 129), 0);
        assert_eq!(sufficient(|it| it.top_n_sigma = 1.0), 0);
        assert_eq!(sufficient(|it| (it.top_k, it.typical_p) = (0, 0.5)), 0);
        assert_eq!(sufficient(|it| (it.top_k, it.top_p, it.min_p) = (0, 1.0, 0.0)), 0);
        assert_eq!(sufficient(|it| it.bias = vec![(900, 60.0)]), 0);
        assert_eq!(sufficient(|it| it.presence_penalty = -1.0), 0);
        assert_eq!(sufficient(|it| it.banned = (0..150).collect()), 0);
        assert_eq!(sufficient(|it| (it.top_k, it.banned) = (0, vec![1])), 0);
        let until_most_have_come =
            sufficient(|it| (it.presence_penalty, it.repeat_last_n) = (50.0, 999));
        assert!((60..128).contains(&until_most_have_come), "{until_most_have_come}");
    }
}
