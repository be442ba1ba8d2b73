//! Drafts: guesses at a text's next few tokens, which one step then checks together.
//!
//! Each token is still sampled from the model's own logits, and a drafted one only saves a step where
//! it turns out the same. So the text does not depend on the drafts, under any sampler or grammar.
//!
//! | File | Its job |
//! |---|---|
//! | `lookup.rs` | Drafting from an earlier place where the text had the same tokens |
//! | `network.rs` | Drafting with the model's MTP block, or with a small model |
//! | `chance.rs`, `costs.rs` | Measuring how often guesses are right, and what steps take |
//! | `choice.rs` | Choosing from those how much to draft |

mod chance;
mod choice;
mod costs;
mod lookup;
mod network;
mod options;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use kvern_formats::SplitMix64;
use kvern_ops::Batch;

use self::chance::Chance;
use self::choice::{Limits, Offer, Source};
use self::costs::Costs;
use self::lookup::Lookup;
use self::network::{Network, Text};
pub use self::options::{DraftModel, DraftOptions};
use crate::{Result, Session};

/// The most drafted tokens in a step. With more, a token's logits would depend on its company.
pub(crate) const MOST_TOKENS: usize = Batch::FEW_TOKENS - 1;
/// What is assumed of a network until it has drafted: its first token, its second, and any later.
const NETWORK_CHANCES: [f32; 3] = [0.7; 3];

/// Some drafted tokens.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Draft {
    pub tokens: Vec<u32>,
    is_from_network: bool,
}

/// What has been learnt of guessing one request's text.
pub(crate) struct Guesses {
    lookup: Lookup,
    network: [Chance; NETWORK_CHANCES.len()],
}

impl Default for Guesses {
    fn default() -> Self {
        Self { lookup: Lookup::default(), network: NETWORK_CHANCES.map(Chance::new) }
    }
}

impl Guesses {
    fn network_chance(&mut self, index: usize) -> &mut Chance {
        &mut self.network[index.min(NETWORK_CHANCES.len() - 1)]
    }
}

/// A request that is about to decode a token.
pub(crate) struct Decoding<'a> {
    /// In the engine, and in the session's cache.
    pub slot: usize,
    pub sequence: usize,
    /// The cache holds all but the last.
    pub tokens: &'a [u32],
    /// The most tokens that it has a use and a place for.
    pub room: usize,
    pub guesses: &'a mut Guesses,
}

/// The drafts that an engine has checked.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct DraftTotals {
    pub drafts: u64,
    pub tokens: u64,
    /// By their place in a draft.
    pub accepted: [u64; MOST_TOKENS],
}

pub(crate) struct Drafter {
    options: DraftOptions,
    network: Option<Network>,
    costs: Costs,
    /// For [`DraftOptions::synthetic_chances`].
    random: SplitMix64,
    pub totals: DraftTotals,
}

impl Drafter {
    /// For an engine with so many slots.
    pub fn new(session: &mut Session, slots: usize) -> Result<Self> {
        let placement = session.placement();
        Ok(Self {
            costs: Costs::new(
                placement.gpu_layers == placement.layers
                    && placement.layers_with_experts_in_ram == 0,
            ),
            options: session.draft_options().clone(),
            network: Network::of(session, slots)?,
            random: SplitMix64(0),
            totals: DraftTotals::default(),
        })
    }

    /// Whether a step of so many requests could take a drafted token.
    pub fn has_room(session: &Session, requests: usize) -> bool {
        session.can_draft() && requests < step_tokens(session)
    }

    /// A draft for each request of a step, which may well be empty.
    pub fn propose(&mut self, session: &mut Session, requests: &mut [Decoding<'_>]) -> Vec<Draft> {
        let limits = Limits {
            tokens: step_tokens(session)
                .min(session.cache().free_states())
                .saturating_sub(requests.len()),
            least_each: self.options.min_tokens,
            is_adaptive: self.options.is_adaptive,
        };
        self.costs.enter(requests.len(), requests.iter().map(|it| it.tokens.len()).sum());
        let offers = Vec::from_iter(requests.iter_mut().map(|request| self.offer(request)));
        let sources = choice::choose(&offers, &limits, &self.costs);

        let mut drafts = vec![Draft::default(); requests.len()];
        let (mut texts, mut passes) = (Vec::new(), 0);
        for (index, (request, source)) in requests.iter().zip(sources).enumerate() {
            let Decoding { slot, sequence, tokens, .. } = *request;
            match source {
                Source::Lookup(count) => {
                    drafts[index].tokens = request.guesses.lookup.draft(tokens, count)
                }
                Source::Network(count) => {
                    texts.push(Text { index, slot, sequence, tokens });
                    passes = count;
                }
            }
        }
        if !texts.is_empty() {
            self.run_network(session, &texts, passes, &mut drafts);
        }
        for draft in drafts.iter_mut().filter(|it| it.tokens.len() < self.options.min_tokens) {
            draft.tokens.clear();
        }
        drafts
    }

    fn offer(&self, request: &mut Decoding<'_>) -> Offer {
        let (guesses, most) = (&mut *request.guesses, request.room.min(self.options.most_tokens()));
        let mut offer = Offer::default();
        if self.options.lookup {
            guesses.lookup.follow(request.tokens);
            offer.lookup = choice::accumulate(guesses.lookup.chances().take(most));
        }
        if self.network.is_some() {
            // What it was like fades, so that a network which has been given up is tried again.
            guesses.network.iter_mut().for_each(Chance::fade);
            offer.network = choice::accumulate((0..most).map(|i| guesses.network_chance(i).get()));
        }
        offer
    }

    /// A failure costs only drafts. If the device is at fault, the step says so.
    fn run_network(
        &mut self,
        session: &mut Session,
        texts: &[Text<'_>],
        passes: usize,
        drafts: &mut [Draft],
    ) {
        let Some(network) = &self.network else { return };
        let started = Instant::now();
        match network.draft(session, texts, passes, self.options.min_probability) {
            Ok(found) => {
                if let Some(longest) = found.iter().map(|(_, tokens)| tokens.len()).max() {
                    self.costs.record_pass(started.elapsed() / passes.min(longest + 1) as u32);
                }
                for (index, tokens) in found {
                    drafts[index] = Draft { tokens, is_from_network: true };
                }
            }
            Err(error) if error.is_shortage() || error.is_interruption() => {}
            Err(error) => {
                tracing::warn!("{} makes no more drafts: {error}", network.name());
                self.network = None;
            }
        }
    }

    /// Records the time of the step that [`Self::propose`] was last asked about, with so many drafted tokens.
    pub fn record_step(&mut self, drafted: usize, time: Duration) {
        self.costs.record_step(drafted, time);
    }

    /// Records whether a draft's token at `index` was the one sampled. Those before it were.
    pub fn record_guess(
        &mut self,
        guesses: &mut Guesses,
        draft: &Draft,
        index: usize,
        is_right: bool,
    ) {
        if index == 0 {
            self.totals.drafts += 1;
            self.totals.tokens += draft.tokens.len() as u64;
        }
        self.totals.accepted[index] += u64::from(is_right);
        // The look-up checks all its guesses itself, drafted or not.
        if draft.is_from_network {
            guesses.network_chance(index).record(is_right);
        }
    }

    /// In a benchmark, whether to take a draft's token at `index` in place of the sampled one.
    pub fn pretends_right(&mut self, index: usize) -> bool {
        let chance = self.options.synthetic_chances.get(index);
        chance.is_some_and(|&chance| {
            (self.random.next_u64() as f64) < f64::from(chance) * u64::MAX as f64
        })
    }
}

/// The most tokens in a step with drafts.
fn step_tokens(session: &Session) -> usize {
    Batch::FEW_TOKENS.min(session.step_tokens())
}
