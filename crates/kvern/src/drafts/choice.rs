//! Choosing each request's drafter and length, for the most tokens a second from a step.

use super::costs::Costs;

/// The sizes to which look-ups may fill a step. Each is planned and timed apart, so they are few.
const STEP_SIZES: [usize; 7] = [2, 3, 4, 6, 8, 12, 16];
/// Drafts must promise this much more speed than none, since the promise is only an estimate.
const LEAST_GAIN: f32 = 1.08;

/// For each token that a drafter could give a request, the chance that it is accepted.
#[derive(Default)]
pub(super) struct Offer {
    pub lookup: Vec<f32>,
    pub network: Vec<f32>,
}

/// From the chance of each token once those before it are right.
pub(super) fn accumulate(chances: impl Iterator<Item = f32>) -> Vec<f32> {
    let products = chances.scan(1.0, |product, chance| {
        *product *= chance;
        Some(*product)
    });
    products.collect()
}

/// With the number of tokens. A network drafts equally many for all its requests.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Source {
    Lookup(usize),
    Network(usize),
}

pub(super) struct Limits {
    /// Drafted tokens, over all requests.
    pub tokens: usize,
    /// A network is not run for fewer.
    pub least_each: usize,
    /// Without it, time counts for nothing.
    pub is_adaptive: bool,
}

/// A source for each offer.
pub(super) fn choose(offers: &[Offer], limits: &Limits, costs: &Costs) -> Vec<Source> {
    let requests = offers.len();
    let cost = |drafted, passes| if limits.is_adaptive { costs.of(drafted, passes) } else { 1.0 };
    let mut best = vec![Source::Lookup(0); requests];
    let margin = if limits.is_adaptive { LEAST_GAIN } else { 1.0 };
    let mut best_speed = margin * requests as f32 / cost(0, 0);

    for passes in [0].into_iter().chain(limits.least_each.max(1)..=limits.tokens) {
        let (mut sources, mut drafted, mut expected) = (Vec::new(), 0, requests as f32);
        for offer in offers {
            let sum = |chances: &[f32]| chances.iter().take(passes).sum::<f32>();
            let is_better =
                offer.network.len() >= passes && sum(&offer.network) > sum(&offer.lookup);
            if is_better && drafted + passes <= limits.tokens {
                drafted += passes;
                expected += sum(&offer.network);
                sources.push(Source::Network(passes));
            } else {
                sources.push(Source::Lookup(0));
            }
        }
        if passes > 0 && drafted == 0 {
            continue;
        }
        // Then the look-ups add their likeliest tokens, one by one.
        let mut is_candidate = passes > 0;
        loop {
            let next = likeliest_next(offers, &sources).filter(|_| drafted < limits.tokens);
            is_candidate |= STEP_SIZES.contains(&(requests + drafted)) || next.is_none();
            let speed = expected / cost(drafted, passes);
            if is_candidate && speed > best_speed {
                (best_speed, best) = (speed, sources.clone());
            }
            let Some((index, count, chance)) = next else { break };
            sources[index] = Source::Lookup(count + 1);
            (drafted, expected, is_candidate) = (drafted + 1, expected + chance, false);
        }
    }
    best
}

/// The request whose look-up has the likeliest further token, how many it has, and that one's chance.
fn likeliest_next(offers: &[Offer], sources: &[Source]) -> Option<(usize, usize, f32)> {
    let next = offers.iter().zip(sources).enumerate().filter_map(|(index, (offer, source))| {
        let Source::Lookup(count) = *source else { return None };
        Some((index, count, *offer.lookup.get(count)?))
    });
    next.max_by(|a, b| a.2.total_cmp(&b.2))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Source::{Lookup, Network};
    use super::*;

    const LIMITS: Limits = Limits { tokens: 15, least_each: 0, is_adaptive: true };

    fn offer(lookup: f32, network: f32) -> Offer {
        let chances = |chance| accumulate([chance; 15].into_iter().filter(|&chance| chance > 0.0));
        Offer { lookup: chances(lookup), network: chances(network) }
    }

    /// Where a plain step takes 100 ms, each drafted token `each` more, and a pass `pass`.
    fn measured(each: u64, pass: u64) -> Costs {
        let mut costs = Costs::new(true);
        for drafted in (0..=15).cycle().take(48) {
            costs.record_step(drafted, Duration::from_millis(100 + each * drafted as u64));
            costs.record_pass(Duration::from_millis(pass));
        }
        costs
    }

    #[test]
    fn length_follows_the_chances_and_the_measured_costs() {
        let chosen = |chance, each| choose(&[offer(chance, 0.0)], &LIMITS, &measured(each, 0))[0];
        assert_eq!(chosen(0.99, 5), Lookup(15));
        assert_eq!(chosen(0.5, 5), Lookup(3));
        assert_eq!(chosen(0.1, 5), Lookup(0));
        assert_eq!(chosen(0.99, 100), Lookup(0));
    }

    #[test]
    fn a_network_drafts_where_it_pays_and_the_look_up_is_worse() {
        let chosen = |offer, pass| choose(&[offer], &LIMITS, &measured(5, pass))[0];
        assert_eq!(chosen(offer(0.3, 0.7), 10), Network(3));
        assert_eq!(chosen(offer(0.0, 0.7), 80), Lookup(0));
        assert_eq!(chosen(offer(0.99, 0.7), 10), Lookup(15));
    }

    #[test]
    fn requests_share_a_step_by_their_chances() {
        let limits = Limits { tokens: 13, ..LIMITS };
        let offers = [offer(0.05, 0.0), offer(0.99, 0.0), offer(0.0, 0.0)];
        assert_eq!(choose(&offers, &limits, &measured(5, 0)), [Lookup(0), Lookup(13), Lookup(0)]);
    }

    #[test]
    fn one_slow_step_does_not_rule_a_size_out() {
        let mut costs = measured(5, 0);
        costs.record_step(15, Duration::from_secs(2));
        assert_eq!(choose(&[offer(0.99, 0.0)], &LIMITS, &costs), [Lookup(15)]);
    }
}
