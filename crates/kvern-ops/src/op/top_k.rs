//! The op that spares the host most of each row of logits.

use std::cmp::Ordering;

use kvern_formats::Matrix;

use super::definition::{Definition, check_distinct};
use crate::error::require;
use crate::{BufferId, BufferSpec, CacheId, Feature, OpKind, Program, Result};

/// The highest values of each row, and the sum that a softmax of the row divides by.
///
/// A row of the output holds the `count` highest values in descending order, then their columns,
/// and last the sum of `exp(value - highest)` over the whole row. Of equal values, the earlier
/// comes first. If any value is not finite, the sum is 0 and the rest is unspecified.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TopK {
    /// `[rows, width]`
    pub input: BufferId,
    /// From 1 to [`Self::MAX_COUNT`], and at most the width.
    pub count: usize,
    /// `[rows, 2 * count + 1]`
    pub output: BufferId,
}

impl TopK {
    /// The most values that can be asked for.
    pub const MAX_COUNT: usize = 128;
    /// Columns are given as f32, which holds every integer up to this.
    const MAX_WIDTH: usize = 1 << f32::MANTISSA_DIGITS;

    /// Names the operands.
    pub fn new(input: BufferId, count: usize, output: BufferId) -> Self {
        Self { input, count, output }
    }

    /// The width of the output.
    pub const fn output_width(count: usize) -> usize {
        2 * count + 1
    }
}

impl<'a> Definition<'a> for &'a TopK {
    fn kind(self) -> OpKind {
        OpKind::TopK
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.input]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input, self.output])?;
        let BufferSpec { rows, width, .. } = *program.buffer(self.input)?;
        require!(width <= TopK::MAX_WIDTH, "top-k takes at most {} columns", TopK::MAX_WIDTH);
        let most = width.min(TopK::MAX_COUNT);
        require!((1..=most).contains(&self.count), "top-k keeps 1 to {most}, not {}", self.count);
        program.check_f32(self.input, rows, width)?;
        program.check_f32(self.output, rows, TopK::output_width(self.count))
    }
}

/// A token with its logit.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "only the CPU backend and the sampler use it")]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// Likeliest first. Ties go to the lower id, so that no result depends on the sort.
    pub fn by_rank(&self, other: &Self) -> Ordering {
        other.logit.total_cmp(&self.logit).then(self.token.cmp(&other.token))
    }

    /// Each of some logits, of which the first is that of the token `first`.
    pub fn numbered(logits: &[f32], first: usize) -> impl Iterator<Item = Self> {
        logits.iter().zip(first as u32..).map(|(&logit, token)| Self { token, logit })
    }

    /// Leaves the `count` likeliest tokens in order, but none whose logit is minus infinity or NaN.
    /// It is one pass, which mostly only compares with a threshold.
    pub fn keep_likeliest(logits: &[f32], count: usize, kept: &mut Vec<Self>) {
        const LANES: usize = 32;
        let mut threshold = f32::NEG_INFINITY;
        kept.clear();
        kept.reserve(2 * count + LANES);
        for (index, run) in logits.chunks(LANES).enumerate() {
            // A fold vectorises, where `any` would stop early and so would not.
            if !run.iter().fold(false, |found, &logit| found | (logit > threshold)) {
                continue;
            }
            let run = Self::numbered(run, index * LANES);
            kept.extend(run.filter(|found| found.logit > threshold));
            if kept.len() >= 2 * count {
                threshold = kept.select_nth_unstable_by(count - 1, Self::by_rank).1.logit;
                kept.truncate(count);
            }
        }
        kept.sort_unstable_by(Self::by_rank);
        kept.truncate(count);
    }
}
