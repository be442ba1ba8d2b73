//! Byte-pair encoding: start from characters, and keep merging the best adjacent pair, leftmost
//! first among equals.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::path::Path;

use foldhash::{HashMap, HashSet};

use super::definition::Merge;
use super::spelling::lone_byte;
use super::{Definition, Limits, Merges, Spelling, Token, TooLong};
use crate::error::{Error, Result};

/// A shorter run of characters merges quickly enough as it is, and is not searched for a cut.
const MIN_WORD_CHARS: usize = 16;

pub(super) struct Bpe {
    /// By spelling. Control tokens are left out, so that text can never merge into one.
    ids: HashMap<Box<str>, u32>,
    ranks: Ranks,
    whole_words: bool,
    /// The token for each lone byte, where there is one.
    byte_tokens: [Option<u32>; 256],
    unknown: Option<u32>,
    /// The pairs of characters that are neighbours in some token. No merge joins any other pair.
    neighbours: HashSet<(char, char)>,
}

/// The lowest rank merges first.
enum Ranks {
    /// From two ids to their rank and the merged id.
    OfPairs(HashMap<(u32, u32), (u32, u32)>),
    /// By the merged token's id.
    OfTokens(Vec<u32>),
}

/// Buffers that one call to `encode` reuses for every piece.
#[derive(Default)]
pub(super) struct Scratch {
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Reverse<Candidate>>,
}

/// A run of characters, in a list linked by index. One that has merged leftwards is empty.
#[derive(Clone, Copy)]
struct Symbol {
    start: usize,
    end: usize,
    id: Option<u32>,
    previous: Option<usize>,
    next: usize,
}

/// A possible merge of symbol `left` with the next. It is stale once that no longer ends at `end`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    left: usize,
    end: usize,
    merged: u32,
}

impl Bpe {
    pub fn new(path: &Path, definition: &Definition) -> Result<Self> {
        let mut ids = HashMap::default();
        let mut byte_tokens = [None; 256];
        let mut neighbours = HashSet::default();
        ids.reserve(definition.tokens.len());
        for (id, token) in (0..).zip(&definition.tokens) {
            let spelling = &*token.spelling;
            if let Some(byte) = lone_byte(spelling).filter(|_| definition.byte_fallback) {
                byte_tokens[usize::from(byte)] = Some(id);
            }
            if token.kind.is_text() {
                ids.insert(spelling.into(), id);
                neighbours.extend(spelling.chars().zip(spelling.chars().skip(1)));
            }
        }
        let ranks = match &definition.merges {
            Merges::Scored(scores) => rank_scores(scores),
            Merges::Listed(merges) => rank_pairs(path, merges, &ids, &definition.tokens)?,
        };
        // A byte-level vocabulary's "unknown" token is only its end-of-text token by another name.
        let unknown = definition.unknown.filter(|_| definition.spelling == Spelling::SentencePiece);
        Ok(Self {
            ids,
            ranks,
            whole_words: definition.whole_words,
            byte_tokens,
            unknown,
            neighbours,
        })
    }

    /// Appends the tokens of one piece, given in the vocabulary's spelling.
    pub fn encode(
        &self,
        piece: &str,
        limits: Limits,
        scratch: &mut Scratch,
        output: &mut Vec<u32>,
    ) -> Result<(), TooLong> {
        if self.whole_words
            && let Some(&id) = self.ids.get(piece)
        {
            output.push(id);
            return limits.check_tokens(output);
        }
        // A piece can be a whole book, since SentencePiece does not split its input. Cutting it
        // where no token could span the cut gives the same result, and keeps the queue short.
        let mut start = 0;
        let mut length = 0;
        let mut previous = '\0';
        for (at, character) in piece.char_indices() {
            if length >= MIN_WORD_CHARS && !self.neighbours.contains(&(previous, character)) {
                self.encode_word(&piece[start..at], scratch, output);
                limits.check_tokens(output)?;
                start = at;
                length = 0;
            }
            previous = character;
            length += 1;
            if length > limits.word_chars {
                return Err(TooLong::Word);
            }
        }
        self.encode_word(&piece[start..], scratch, output);
        limits.check_tokens(output)
    }

    fn encode_word(&self, word: &str, scratch: &mut Scratch, output: &mut Vec<u32>) {
        let Scratch { symbols, queue } = scratch;
        symbols.clear();
        symbols.extend(word.char_indices().enumerate().map(|(index, (start, c))| {
            let end = start + c.len_utf8();
            let id = self.ids.get(&word[start..end]).copied();
            Symbol { start, end, id, previous: index.checked_sub(1), next: index + 1 }
        }));
        queue.extend((0..symbols.len()).filter_map(|left| self.candidate(word, symbols, left)));

        while let Some(Reverse(Candidate { left, end, merged, .. })) = queue.pop() {
            let symbol = symbols[left];
            let is_current = symbol.start < symbol.end
                && symbols.get(symbol.next).is_some_and(|right| right.end == end);
            if !is_current {
                continue;
            }
            let right = &mut symbols[symbol.next];
            right.end = right.start;
            let next = right.next;
            symbols[left] = Symbol { end, id: Some(merged), next, ..symbol };
            if let Some(after) = symbols.get_mut(next) {
                after.previous = Some(left);
            }
            let changed = [symbol.previous, Some(left)].into_iter().flatten();
            queue.extend(changed.filter_map(|left| self.candidate(word, symbols, left)));
        }

        for symbol in symbols.iter().filter(|symbol| symbol.start < symbol.end) {
            match symbol.id {
                Some(id) => output.push(id),
                None => self.spell_out(&word[symbol.start..symbol.end], output),
            }
        }
    }

    fn candidate(&self, word: &str, symbols: &[Symbol], left: usize) -> Option<Reverse<Candidate>> {
        let (first, second) = (&symbols[left], symbols.get(symbols[left].next)?);
        let (rank, merged) = match &self.ranks {
            Ranks::OfPairs(pairs) => *pairs.get(&(first.id?, second.id?))?,
            Ranks::OfTokens(ranks) => {
                let merged = *self.ids.get(&word[first.start..second.end])?;
                (ranks[merged as usize], merged)
            }
        };
        Some(Reverse(Candidate { rank, left, end: second.end, merged }))
    }

    /// A character with no token becomes its bytes, or else the unknown token. If the vocabulary
    /// has neither it is dropped, as it was when the model was trained.
    fn spell_out(&self, character: &str, output: &mut Vec<u32>) {
        let tokens = character.bytes().map(|byte| self.byte_tokens[usize::from(byte)]);
        if tokens.clone().all(|token| token.is_some()) {
            output.extend(tokens.flatten());
        } else {
            output.extend(self.unknown);
        }
    }
}

fn rank_pairs(
    path: &Path,
    merges: &[Merge],
    ids: &HashMap<Box<str>, u32>,
    tokens: &[Token],
) -> Result<Ranks> {
    // A merge may name a token that text must not become. That merge never applies.
    let unmergeable: HashSet<&str> =
        tokens.iter().filter(|token| !token.kind.is_text()).map(|token| &*token.spelling).collect();
    let mut pairs = HashMap::default();
    pairs.reserve(merges.len());
    let mut joined = String::new();
    for (rank, (left, right)) in (0..).zip(merges) {
        joined.clear();
        joined.extend([&**left, right]);
        let parts = [&**left, right, &joined];
        if let [Some(&left), Some(&right), Some(&merged)] = parts.map(|part| ids.get(part)) {
            pairs.entry((left, right)).or_insert((rank, merged));
        } else if !parts.iter().any(|part| unmergeable.contains(part)) {
            let cause = format!("merge {left:?} + {right:?} uses a token not in the vocabulary");
            return Err(Error::invalid(path, cause));
        }
    }
    Ok(Ranks::OfPairs(pairs))
}

/// A token's rank is the number of higher scores. Equal scores tie.
fn rank_scores(scores: &[f64]) -> Ranks {
    let mut descending = scores.to_vec();
    descending.sort_by(|a, b| b.total_cmp(a));
    let rank = |score| descending.partition_point(|other| other > score) as u32;
    Ranks::OfTokens(scores.iter().map(rank).collect())
}
