//! The stages that may drop the likeliest token. Each leaves at least one, with the likeliest first.

use kvern_ops::Candidate;

use super::{odds, reach, total_odds};
use crate::Tokenizer;

/// For completing code, a token that is less likely than this is not worth showing.
const LEAST_INFILL_PROBABILITY: f64 = 0.2;

/// Sorts the candidates, and returns what gives a logit's probability among them.
fn sort(candidates: &mut [Candidate]) -> impl Fn(f32) -> f64 + use<> {
    candidates.sort_unstable_by(Candidate::by_rank);
    let best = candidates[0];
    let total = total_odds(best, candidates);
    move |logit| odds(best, logit) / total
}

/// Locally typical sampling (Meister et al., 2022).
pub(super) fn keep_typical(candidates: &mut Vec<Candidate>, mass: f32) {
    let probability = sort(candidates);
    candidates.retain(|candidate| probability(candidate.logit) > 0.0);
    // A token's surprise is a constant less its logit, so the expected one is that of the mean logit.
    let mean: f64 = candidates.iter().map(|it| probability(it.logit) * f64::from(it.logit)).sum();
    let distance = |candidate: &Candidate| (f64::from(candidate.logit) - mean).abs();
    candidates.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
    candidates.truncate(reach(candidates, mass.into(), probability) + 1);
    candidates.sort_unstable_by(Candidate::by_rank);
}

/// XTC: of the tokens that reach the threshold, only the least likely stays.
pub(super) fn exclude_top_choices(candidates: &mut Vec<Candidate>, threshold: f32) {
    let probability = sort(candidates);
    let above = candidates.partition_point(|it| probability(it.logit) >= f64::from(threshold));
    candidates.drain(..above.saturating_sub(1));
}

/// Ends the text if an end has a fair share, or if no continuation is likely. Tokens that begin
/// alike count as one continuation.
pub(super) fn keep_for_infill(candidates: &mut Vec<Candidate>, tokenizer: &Tokenizer) {
    /// Past the likeliest few nothing can reach the least probability, and comparing is quadratic.
    const MOST_COMPARED: usize = 128;
    let probability = sort(candidates);
    let is_end = |candidate: &Candidate| tokenizer.is_end_of_generation(candidate.token);
    let ending: f64 =
        candidates.iter().filter(|it| is_end(it)).map(|it| probability(it.logit)).sum();
    if 3.0 * ending * candidates.len() as f64 > 1.0 - ending {
        return candidates.retain(is_end);
    }

    let mut groups: Vec<(Candidate, f64)> = Vec::new();
    for &candidate in candidates.iter().take(MOST_COMPARED).filter(|it| !is_end(it)) {
        let text = tokenizer.token_bytes(candidate.token);
        let begins_alike = |(leader, _): &&mut (Candidate, f64)| {
            let other = tokenizer.token_bytes(leader.token);
            text.starts_with(other) || other.starts_with(text)
        };
        match groups.iter_mut().find(begins_alike) {
            Some((_, sum)) => *sum += probability(candidate.logit),
            None => groups.push((candidate, probability(candidate.logit))),
        }
    }
    groups.retain(|&(_, sum)| sum >= LEAST_INFILL_PROBABILITY);
    let end = candidates.iter().copied().find(is_end);
    let end = end
        .or(tokenizer.eos().map(|token| Candidate { token, logit: 0.0 }))
        .unwrap_or(candidates[0]);
    candidates.clear();
    candidates.extend(
        groups.iter().map(|(it, sum)| Candidate { token: it.token, logit: sum.ln() as f32 }),
    );
    if candidates.is_empty() {
        candidates.push(end);
    }
    candidates.sort_unstable_by(Candidate::by_rank);
}
