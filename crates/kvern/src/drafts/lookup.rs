//! Drafting by look-up: find where the text last ended as it does now, and guess that it goes on as
//! it did there. The longer the match, the likelier that is.

use super::MOST_TOKENS;
use super::chance::Chance;

/// The lengths of the runs of tokens that are indexed. The longer finds a far match, which recent
/// short ones would hide.
const RUNS: [usize; 2] = [2, 5];
/// How many earlier places of each run are compared, and how far back.
const MOST_PLACES: usize = 24;
const LONGEST_MATCH: usize = 32;
const HASH_BITS: u32 = 16;
/// Kinds of match: the least length of each, and what is assumed of its guesses.
const KINDS: [(usize, f32); 7] =
    [(2, 0.2), (3, 0.3), (4, 0.45), (6, 0.6), (9, 0.75), (16, 0.85), (LONGEST_MATCH, 0.93)];

/// Where each run of some length has ended before. No run ends at 0, so that stands for nowhere.
#[derive(Default)]
struct Index {
    /// By hash.
    latest: Vec<u32>,
    /// By a run's end: where the last with the same hash ended.
    earlier: Vec<u32>,
}

impl Index {
    /// Adds the runs that end within `tokens`, and that it lacks.
    fn extend(&mut self, tokens: &[u32], run: usize) {
        self.latest.resize(1 << HASH_BITS, 0);
        self.earlier.resize(self.earlier.len().max(run), 0);
        for end in self.earlier.len()..=tokens.len() {
            let mix =
                |hash: u32, &token: &u32| (hash.rotate_left(5) ^ token).wrapping_mul(0x9e37_79b1);
            let hash = tokens[end - run..end].iter().fold(0, mix) >> (32 - HASH_BITS);
            self.earlier.push(std::mem::replace(&mut self.latest[hash as usize], end as u32));
        }
    }

    /// The ends of earlier runs that may be like the one at `end`, the latest first.
    fn places(&self, end: usize) -> impl Iterator<Item = usize> {
        let earlier = |&end: &usize| Some(self.earlier[end] as usize).filter(|&place| place > 0);
        std::iter::successors(earlier(&end), earlier).take(MOST_PLACES)
    }
}

/// An earlier place, before which the text has its last `length` tokens.
#[derive(Clone, Copy)]
struct Match {
    place: usize,
    length: usize,
}

/// For one text, which only grows.
pub(super) struct Lookup {
    indexes: [Index; RUNS.len()],
    /// How many tokens it has followed, and their match.
    followed: usize,
    found: Option<Match>,
    chances: [Chance; KINDS.len()],
}

impl Default for Lookup {
    fn default() -> Self {
        let chances = KINDS.map(|(_, prior)| Chance::new(prior));
        Self { indexes: Default::default(), followed: 0, found: None, chances }
    }
}

fn kind(length: usize) -> usize {
    KINDS.partition_point(|&(least, _)| least <= length) - 1
}

impl Lookup {
    /// Takes in the text's new tokens. It learns from what it would have guessed for each of a few.
    pub fn follow(&mut self, tokens: &[u32]) {
        self.indexes.iter_mut().zip(RUNS).for_each(|(index, run)| index.extend(tokens, run));
        if self.followed + MOST_TOKENS + 1 < tokens.len() {
            (self.followed, self.found) = (tokens.len() - 1, None);
        }
        for end in self.followed + 1..=tokens.len() {
            let continued = self.found.and_then(|Match { place, length }| {
                let is_right = tokens[place] == tokens[end - 1];
                self.chances[kind(length)].record(is_right);
                is_right.then_some(Match { place: place + 1, length: length + 1 })
            });
            self.found = self.longest_match(&tokens[..end], continued);
        }
        self.followed = tokens.len();
    }

    /// Of equally long ones, it keeps the one that it has, or takes the latest.
    fn longest_match(&self, tokens: &[u32], mut best: Option<Match>) -> Option<Match> {
        for place in self.indexes.iter().flat_map(|index| index.places(tokens.len())) {
            let to_beat = best.map_or(RUNS[0] - 1, |best| best.length);
            if to_beat >= LONGEST_MATCH {
                break;
            }
            let pairs = tokens[..place].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            let length = pairs.take_while(|(a, b)| a == b).count();
            if length > to_beat {
                best = Some(Match { place, length });
            }
        }
        best
    }

    /// For each token of a draft, the chance that it is right once those before it are.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        let lengths = self.found.into_iter().flat_map(|found| found.length..);
        lengths.map(|length| self.chances[kind(length)].get())
    }

    /// The next `count` of the tokens that it has followed. A match that runs into their end repeats.
    pub fn draft(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        let after = self.found.map_or(&[][..], |found| &tokens[found.place..]);
        after.iter().cycle().take(count).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(tokens: &[u32], count: usize) -> Vec<u32> {
        let mut lookup = Lookup::default();
        lookup.follow(tokens);
        lookup.draft(tokens, count)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(draft(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3], 2), [4, 5]);
        assert_eq!(draft(&[2, 3, 4, 5, 9, 2, 3, 6, 7, 8, 2, 3], 2), [6, 7]);
        assert!(draft(&[1, 2, 3, 2], 2).is_empty());
        assert!(draft(&[1], 2).is_empty());
    }

    #[test]
    fn a_short_period_repeats() {
        assert_eq!(draft(&[9, 1, 2, 1, 2], 5), [1, 2, 1, 2, 1]);
    }

    #[test]
    fn many_recent_short_matches_do_not_hide_a_far_long_one() {
        let recent = (100..1100).flat_map(|token| [4, 5, token]);
        let tokens = Vec::from_iter((1..=7).chain(recent).chain(1..=5));
        assert_eq!(draft(&tokens, 2), [6, 7]);
    }

    #[test]
    fn chances_follow_what_would_have_been_guessed() {
        let chance_after = |text: Vec<u32>| {
            let mut lookup = Lookup::default();
            (1..=text.len()).for_each(|end| lookup.follow(&text[..end]));
            lookup.chances().next().unwrap()
        };
        assert!(chance_after(Vec::from_iter((0..100).chain(0..90))) > 0.98);
        assert!(chance_after((10..60).flat_map(|token| [token, 1, 2]).collect()) < 0.05);
    }
}
