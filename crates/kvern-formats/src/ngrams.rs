//! Qwen4's table of n-grams, and the hash by which a token finds its rows.

use std::ops::Range;

use crate::{Error, Matrix};

/// A table far too large to load, of which each token reads one row for each *head*. A head hashes
/// the token with those before it into its own range of rows: the first heads take 2 tokens, the
/// next as many take 3, and so on.
#[derive(Debug)]
pub struct NgramTable {
    /// The table's rows, in order, each part with the index of its first.
    parts: Vec<(u64, Matrix)>,
    /// For the token itself, and then for each one before it.
    multipliers: Vec<u64>,
    heads: Vec<Range<u64>>,
    end_of_text: u32,
}

impl NgramTable {
    /// The longest n-gram.
    pub const MAX_TOKENS: usize = 8;
    /// Earlier tokens are kept in f32, which holds ids below this exactly.
    pub const ID_LIMIT: usize = (1 << 24) - 1;

    /// Checks that the parts are alike, and hold every head's rows. It reads none of them.
    pub fn new(
        parts: Vec<Matrix>,
        multipliers: Vec<u64>,
        heads: Vec<Range<u64>>,
        end_of_text: u32,
    ) -> Result<Self, Error> {
        let refuse = |cause: String| Err(Error::Shape(cause));
        let (longest, most) = (multipliers.len(), Self::MAX_TOKENS);
        if !(2..=most).contains(&longest) {
            return refuse(format!("an n-gram has 2 to {most} tokens, not {longest}"));
        }
        if heads.is_empty() || !heads.len().is_multiple_of(longest - 1) {
            let count = heads.len();
            return refuse(format!("{count} heads do not divide among n-grams of 2 to {longest}"));
        }
        if parts.iter().any(|part| part.cols() != parts[0].cols()) {
            return refuse("the parts of an n-gram table differ in width".into());
        }
        let mut rows = 0;
        let mut placed = Vec::new();
        for part in parts {
            part.data().expect_scattered_reads();
            let first = rows;
            rows += part.rows() as u64;
            placed.push((first, part));
        }
        if let Some(head) = heads.iter().find(|head| head.is_empty() || head.end > rows) {
            return refuse(format!("a head cannot take rows {head:?} of {rows}"));
        }
        Ok(Self { parts: placed, multipliers, heads, end_of_text })
    }

    /// The values that a token gets, over all heads.
    pub fn width(&self) -> usize {
        self.heads.len() * self.parts[0].1.cols()
    }

    /// How many earlier tokens the hash takes.
    pub fn history_len(&self) -> usize {
        self.multipliers.len() - 1
    }

    /// The values of each head's first and last rows, which tell tables apart.
    pub fn sample(&self) -> impl Iterator<Item = f32> {
        self.heads.iter().flat_map(|head| [head.start, head.end - 1]).flat_map(|row| {
            let mut values = vec![0.0; self.parts[0].1.cols()];
            self.decode_row(row, &mut values);
            values
        })
    }

    /// Every number that the hash depends on.
    pub fn constants(&self) -> impl Iterator<Item = u64> {
        let heads = self.heads.iter().flat_map(|head| [head.start, head.end]);
        self.multipliers.iter().copied().chain(heads).chain([self.end_of_text.into()])
    }

    /// Fills `values` for a token.
    ///
    /// `history` holds 1 more than each earlier id, latest first. A 0 stands for a token before the
    /// start of the text or before an end of text, which is hashed as an end of text.
    pub fn look_up(&self, token: u32, history: &[f32], values: &mut [f32]) {
        let each_length = self.heads.len() / self.history_len();
        let mut rows = values.chunks_exact_mut(self.parts[0].1.cols());
        let mut hash = u64::from(token).wrapping_mul(self.multipliers[0]);
        let earlier = history.iter().zip(&self.multipliers[1..]);
        for ((&kept, &multiplier), heads) in earlier.zip(self.heads.chunks(each_length)) {
            let id = (kept as u32).checked_sub(1).unwrap_or(self.end_of_text);
            hash ^= u64::from(id).wrapping_mul(multiplier);
            for (head, values) in heads.iter().zip(&mut rows) {
                self.decode_row(head.start + hash % (head.end - head.start), values);
            }
        }
    }

    /// Moves a history past a token.
    pub fn remember(&self, token: u32, history: &mut [f32]) {
        if token == self.end_of_text {
            history.fill(0.0);
        } else {
            history.rotate_right(1);
            history[0] = token as f32 + 1.0;
        }
    }

    fn decode_row(&self, row: u64, values: &mut [f32]) {
        let (first, part) = &self.parts[self.parts.partition_point(|(first, _)| *first <= row) - 1];
        part.ty().decode(part.row((row - first) as usize), values);
        values.iter_mut().for_each(|value| *value *= part.scale());
    }
}
