//! What changes from one step to the next: the tokens of some sequences, and where their pages are.

use std::ops::Range;

use kvern_formats::PAGE_TOKENS;

use crate::error::require;
use crate::{Capacity, Op, Program, Result, Rows};

/// The next tokens of one sequence.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Span<'a> {
    /// At least one, and no more than [`Span::longest`] allows.
    pub tokens: &'a [u32],
    /// The position of the first.
    pub position: usize,
    /// The sequence's slot.
    pub slot: usize,
    /// The sequence's page table, at least up to the page of the last token.
    pub pages: &'a [u32],
    /// How many of the last tokens want an output.
    pub outputs: usize,
}

impl<'a> Span<'a> {
    /// A span that wants no outputs.
    pub fn new(tokens: &'a [u32], position: usize, slot: usize, pages: &'a [u32]) -> Self {
        Self { tokens, position, slot, pages, outputs: 0 }
    }

    /// The same span, wanting outputs for its last `outputs` tokens.
    pub fn with_outputs(self, outputs: usize) -> Self {
        Self { outputs, ..self }
    }

    /// The most tokens that one span can take from `position`. One that starts inside a page
    /// ends in that page, because a slot holds a single open page.
    pub fn longest(position: usize) -> usize {
        match position % PAGE_TOKENS {
            0 => usize::MAX,
            row => PAGE_TOKENS - row,
        }
    }
}

/// The part of a span that lies in one page: the unit that cache kernels work on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// The index in the batch of its first token.
    pub first_token: usize,
    /// The number of tokens: 1 to [`PAGE_TOKENS`].
    pub len: usize,
    /// The position of its first token.
    pub position: usize,
    /// The sequence's slot.
    pub slot: usize,
    /// Where the sequence's page table starts in [`Batch::page_tables`].
    pub table: usize,
}

impl Segment {
    /// The indices of its tokens in the batch.
    pub fn tokens(&self) -> Range<usize> {
        self.first_token..self.first_token + self.len
    }

    /// The number of full pages before its own.
    pub fn page_index(&self) -> usize {
        self.position / PAGE_TOKENS
    }

    /// Its rows in its own page.
    pub fn rows(&self) -> Range<usize> {
        self.position % PAGE_TOKENS..self.position % PAGE_TOKENS + self.len
    }

    /// Whether it ends on its page's last row.
    pub fn completes_page(&self) -> bool {
        self.rows().end == PAGE_TOKENS
    }

    /// Whether it fills a page alone. The slot's open page is then neither read nor written.
    pub fn is_whole_page(&self) -> bool {
        self.len == PAGE_TOKENS
    }
}

/// A ragged batch. Clearing one and pushing spans again allocates nothing once it has grown.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    segments: Vec<Segment>,
    page_tables: Vec<u32>,
    outputs: Vec<u32>,
    row_indices: Vec<u32>,
}

impl Batch {
    /// Empties the batch.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.segments.clear();
        self.page_tables.clear();
        self.outputs.clear();
        self.row_indices.clear();
    }

    /// Adds one sequence's tokens. No two spans may share a slot or write the same page.
    pub fn push(&mut self, span: Span<'_>) -> Result<()> {
        let Span { tokens, position, slot, pages, outputs } = span;
        let count = tokens.len();
        require!(count > 0, "a span has no tokens");
        require!(
            count <= Span::longest(position),
            "{count} tokens from position {position} leave the page that they start inside"
        );
        require!(outputs <= count, "{count} tokens cannot give {outputs} outputs");
        let page_count = position.saturating_add(count).div_ceil(PAGE_TOKENS);
        require!(
            page_count <= pages.len(),
            "{count} tokens from position {position} need {page_count} pages, not {}",
            pages.len()
        );
        require!(
            self.segments.iter().all(|other| other.slot != slot),
            "two spans share slot {slot}"
        );
        let written = &pages[position / PAGE_TOKENS..page_count];
        for (index, &page) in written.iter().enumerate() {
            let taken = written[..index].contains(&page)
                || self.segments.iter().any(|other| self.own_page(other) == page as usize);
            require!(!taken, "page {page} would be written twice");
        }

        let (first_token, table) = (self.tokens.len(), self.page_tables.len());
        self.segments.extend((0..count).step_by(PAGE_TOKENS).map(|offset| Segment {
            first_token: first_token + offset,
            len: (count - offset).min(PAGE_TOKENS),
            position: position + offset,
            slot,
            table,
        }));
        self.tokens.extend_from_slice(tokens);
        self.page_tables.extend_from_slice(&pages[..page_count]);
        self.outputs
            .extend((self.tokens.len() - outputs..self.tokens.len()).map(|index| index as u32));
        Ok(())
    }

    /// Sets the target rows of [`Op::SetRows`]. No row may be named twice.
    pub fn set_row_indices(&mut self, indices: &[u32]) -> Result<()> {
        let mut sorted = indices.to_vec();
        sorted.sort_unstable();
        for pair in sorted.windows(2) {
            require!(pair[0] != pair[1], "row {} would be written twice", pair[0]);
        }
        self.row_indices = indices.to_vec();
        Ok(())
    }

    /// All spans' tokens, end to end.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The spans cut at page boundaries, in the order of their tokens.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// All spans' page tables, end to end.
    pub fn page_tables(&self) -> &[u32] {
        &self.page_tables
    }

    /// The ascending indices of the tokens that want an output.
    pub fn outputs(&self) -> &[u32] {
        &self.outputs
    }

    /// The target rows of [`Op::SetRows`].
    pub fn row_indices(&self) -> &[u32] {
        &self.row_indices
    }

    /// The pages that a segment attends to; the last is its own.
    pub fn pages(&self, segment: &Segment) -> &[u32] {
        &self.page_tables[segment.table..=segment.table + segment.page_index()]
    }

    /// The page that a segment writes.
    pub fn own_page(&self, segment: &Segment) -> usize {
        self.page_tables[segment.table + segment.page_index()] as usize
    }

    /// Each token's position.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.segments.iter().flat_map(|segment| segment.position..segment.position + segment.len)
    }

    /// How many rows of a buffer this batch uses.
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens.len(),
            Rows::Outputs => self.outputs.len(),
            Rows::Fixed(count) => count,
        }
    }

    /// Checks that running `ops` on this batch stays inside every buffer, table and cache.
    /// Every executor calls this before it touches anything.
    pub fn check(&self, program: &Program, ops: &Range<usize>, capacity: Capacity) -> Result<()> {
        let limits = program.limits();
        let (tokens, outputs) = (self.tokens.len(), self.outputs.len());
        require!(tokens <= limits.tokens, "{tokens} tokens do not fit a step of {}", limits.tokens);
        require!(
            outputs <= limits.outputs,
            "{outputs} outputs do not fit a step of {}",
            limits.outputs
        );
        require!(
            ops.start <= ops.end && ops.end <= program.ops().len(),
            "there are no ops {ops:?}"
        );
        let first_beyond =
            |ids: &[u32], count: usize| ids.iter().copied().find(|&id| id as usize >= count);
        let mut uses_cache = false;
        for op in &program.ops()[ops.clone()] {
            uses_cache |= op.cache().is_some();
            let (what, count, beyond) = match op {
                Op::Embed { table, .. } => {
                    ("token", table.rows(), first_beyond(&self.tokens, table.rows()))
                }
                Op::SetRows { source, target } => {
                    let (given, rows) = (self.row_indices.len(), program.buffer(*source)?.max_rows);
                    require!(
                        given <= rows,
                        "{given} row indices were given for {rows} source rows"
                    );
                    let rows = program.buffer(*target)?.max_rows;
                    ("row index", rows, first_beyond(&self.row_indices, rows))
                }
                _ => continue,
            };
            require!(
                beyond.is_none(),
                "{what} {} is out of range: there are {count}",
                beyond.unwrap_or(0)
            );
        }
        if uses_cache {
            let beyond = first_beyond(&self.page_tables, capacity.pages);
            require!(
                beyond.is_none(),
                "page {} is not among the {} reserved",
                beyond.unwrap_or(0),
                capacity.pages
            );
            for Segment { slot, .. } in &self.segments {
                require!(
                    *slot < capacity.slots,
                    "slot {slot} is not among the {} reserved",
                    capacity.slots
                );
            }
        }
        Ok(())
    }
}
