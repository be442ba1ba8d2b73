//! Reading one head's keys or values from a page, while the next page is prefetched.

use std::ops::Range;

use kvern_formats::{BLOCK_TOKENS, DenseType, PAGE_TOKENS, STRIP_COLUMNS};
use kvern_ops::Batch;

use super::softmax::PageRow;
use super::{LayerPlan, SidePlan};
use crate::isa::Isa;
use crate::tile::Ahead;
use crate::vector::{decode_dense, prefetch, scale};

/// One layer's cache, as one batch sees it.
pub(super) struct CacheReader<'a> {
    pub layer: &'a LayerPlan,
    pub batch: &'a Batch,
    /// By side: the batch's own `[tokens, kv_heads, head_size]`.
    pub rows: [&'a [f32]; 2],
    pub pages: [&'a [u8]; 2],
    pub slots: &'a [u8],
}

/// One side of a page, as attention finds it.
#[derive(Clone, Copy)]
pub enum PageView<'a> {
    Dense(DensePage<'a>),
    Coded(CodedPage<'a>),
}

#[derive(Clone, Copy)]
pub struct DensePage<'a> {
    pub ty: DenseType,
    /// The head's `[PAGE_TOKENS, stride]`.
    pub bytes: &'a [u8],
    /// The same in the next page.
    pub ahead: Ahead,
}

#[derive(Clone, Copy)]
pub struct CodedPage<'a> {
    /// The whole page, and the one after it.
    pub bytes: &'a [u8],
    pub next: &'a [u8],
    /// Any f16 rows that replace the head's first ones.
    pub sinks: &'a [u8],
    /// For sealed blocks that were gathered, the page of each, which has its mean and its unit.
    pub origins: &'a [&'a [u8]],
}

impl CodedPage<'_> {
    /// Expands the first `rows` rows of a head's window into `tile`. Returns the window's width.
    #[inline(always)]
    pub(super) fn expand<S: Isa>(
        &self,
        simd: S,
        plan: &SidePlan,
        head: usize,
        rows: usize,
        tile: &mut [f32],
    ) -> usize {
        let (window, strip_bytes) = (&plan.windows[head], plan.layout.strip_bytes());
        let strips =
            window.start / STRIP_COLUMNS * strip_bytes..window.end / STRIP_COLUMNS * strip_bytes;
        plan.table.expand(
            simd,
            plan.layout.side(),
            &self.bytes[strips],
            rows,
            bytemuck::cast_slice_mut(tile),
        );
        window.len()
    }

    /// The next page's codes for one pass over some columns of a head's window.
    #[inline(always)]
    pub(super) fn ahead(
        &self,
        plan: &SidePlan,
        head: usize,
        columns: &Range<usize>,
        pass: usize,
    ) -> Ahead {
        // A pass can fetch four bits for each code, so only the widest codes need both.
        let (bits, start) = (plan.layout.ty().bits(), plan.windows[head].start + columns.start);
        if 4 * pass >= bits {
            return Ahead::NOTHING;
        }
        let column = start + pass * columns.len() / 2;
        let bits_in_pass = bits / bits.div_ceil(4);
        Ahead::new(self.next[column * PAGE_TOKENS * bits / 8..].as_ptr(), bits_in_pass)
    }

    /// Fills `mean` from a sealed page. Returns whether all rows have that one.
    #[inline(always)]
    pub(super) fn load_mean<S: Isa>(
        &self,
        simd: S,
        plan: &SidePlan,
        head: usize,
        mean: &mut [f32],
    ) -> bool {
        let has_mean = plan.layout.ty().is_sealed() && self.origins.is_empty();
        if has_mean {
            let start = plan.layout.mean_offset(head);
            prefetch(simd, self.next[start..].as_ptr(), 2 * mean.len());
            decode_dense(simd, DenseType::F16, &self.bytes[start..], mean);
        }
        has_mean
    }

    /// The rows of gathered blocks that came from one page, each run with that page.
    #[inline(always)]
    pub(super) fn gathered_runs(&self) -> impl Iterator<Item = (Range<usize>, &[u8])> {
        self.origins.chunk_by(|a, b| std::ptr::eq(*a, *b)).scan(0, |end, run| {
            let start = std::mem::replace(end, *end + run.len() * BLOCK_TOKENS);
            Some((start..*end, run[0]))
        })
    }

    /// What an expanded byte is worth in each row of one scale group.
    #[inline(always)]
    pub(super) fn steps<S: Isa>(&self, simd: S, plan: &SidePlan, index: usize) -> PageRow {
        let (start, mut steps) = (plan.layout.scales_offset(index), [0.0; PAGE_TOKENS]);
        if plan.layout.ty().is_sealed() {
            let unit_start = plan.layout.unit_offset(index);
            prefetch(simd, self.next[start..].as_ptr(), PAGE_TOKENS);
            simd.prefetch(self.next[unit_start..].as_ptr());
            let mut fill = |rows: Range<usize>, page: &[u8]| {
                let unit: f32 = bytemuck::pod_read_unaligned(&page[unit_start..][..4]);
                for (step, &scale) in steps[rows.clone()].iter_mut().zip(&self.bytes[start..][rows])
                {
                    *step = unit * f32::from(scale);
                }
            };
            if self.origins.is_empty() {
                fill(0..PAGE_TOKENS, self.bytes);
            }
            self.gathered_runs().for_each(|(rows, page)| fill(rows, page));
        } else {
            prefetch(simd, self.next[start..].as_ptr(), 2 * PAGE_TOKENS);
            decode_dense(simd, DenseType::F16, &self.bytes[start..][..2 * PAGE_TOKENS], &mut steps);
            scale(simd, &mut steps, plan.table.step);
        }
        steps
    }
}
