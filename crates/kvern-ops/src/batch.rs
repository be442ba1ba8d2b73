//! What changes from one step to the next: the tokens of some sequences, and where their pages are.

use std::ops::Range;

use kvern_formats::PAGE_TOKENS;

use crate::error::require;
use crate::gpu::used_rows;
use crate::{CacheShape, Capacity, Embed, Op, PagePool, Program, Result, Rows};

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
    /// The sequence's page table, at least up to the page of the last token. It may be empty
    /// for a program with no cache of [`PagePool::Full`].
    pub pages: &'a [u32],
    /// The same for [`PagePool::Window`]. The entries before every window are never read, and may
    /// hold anything.
    pub window_pages: &'a [u32],
    /// For recurrent ops: [`Recurrence::from`] and [`Recurrence::to`].
    pub states: Option<(Option<usize>, usize)>,
    /// How many of the last tokens want an output.
    pub outputs: usize,
}

impl<'a> Span<'a> {
    /// A span that wants no outputs.
    pub fn new(tokens: &'a [u32], position: usize, slot: usize, pages: &'a [u32]) -> Self {
        Self { tokens, position, slot, pages, window_pages: &[], states: None, outputs: 0 }
    }

    /// A span for a program with recurrent ops and no pages, where positions mean nothing. The
    /// states are those of [`Self::with_states`].
    pub fn recurrent(tokens: &'a [u32], from: Option<usize>, to: usize) -> Self {
        Self::new(tokens, 0, to, &[]).with_states(from, to)
    }

    /// The same span, with a page table for the caches that have a window.
    pub fn with_window_pages(self, window_pages: &'a [u32]) -> Self {
        Self { window_pages, ..self }
    }

    /// The same span, whose recurrent ops start from the state `from`, or from zeros, and end in
    /// the state `to`. They leave `from` as it is, so it can serve as a checkpoint.
    pub fn with_states(self, from: Option<usize>, to: usize) -> Self {
        Self { states: Some((from, to)), ..self }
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
    /// Where the sequence's page table starts in [`Batch::page_tables`], in either pool.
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

    /// The first position that its first token sees.
    pub fn first_visible(&self, window: Option<usize>) -> usize {
        window.map_or(0, |window| (self.position + 1).saturating_sub(window))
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

/// A whole span, as recurrent ops see it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recurrence {
    /// The index in the batch of its first token.
    pub first_token: usize,
    /// The number of tokens: at least 1.
    pub len: usize,
    /// The state before its first token; `None` for zeros. No span of the batch ends in it.
    pub from: Option<usize>,
    /// Where the state after its last token goes. What that held is never read.
    pub to: usize,
}

impl Recurrence {
    /// The indices of its tokens in the batch.
    pub fn tokens(&self) -> Range<usize> {
        self.first_token..self.first_token + self.len
    }
}

/// A ragged batch. Clearing one and pushing spans again allocates nothing once it has grown.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    segments: Vec<Segment>,
    page_tables: [Vec<u32>; 2], // by pool
    recurrences: Vec<Recurrence>,
    outputs: Vec<u32>,
    row_indices: Vec<u32>,
}

impl Batch {
    /// What [`Self::page_tables`] holds for a span that has no table in a pool.
    pub const NO_PAGE: u32 = u32::MAX;

    /// Empties the batch.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.segments.clear();
        self.page_tables.iter_mut().for_each(Vec::clear);
        self.recurrences.clear();
        self.outputs.clear();
        self.row_indices.clear();
    }

    /// Adds one sequence's tokens. No two spans may share a slot, or write the same page or state.
    pub fn push(&mut self, span: Span<'_>) -> Result<()> {
        let Span { tokens, position, slot, pages, window_pages, states, outputs } = span;
        let count = tokens.len();
        require!(count > 0, "a span has no tokens");
        require!(
            count <= Span::longest(position),
            "{count} tokens from position {position} leave the page that they start inside"
        );
        require!(outputs <= count, "{count} tokens cannot give {outputs} outputs");
        require!(
            position.saturating_add(count) < 1 << 31,
            "position {position} is beyond any context"
        );
        require!(
            self.segments.iter().all(|other| other.slot != slot),
            "two spans share slot {slot}"
        );
        let page_count = (position + count).div_ceil(PAGE_TOKENS);
        let tables = PagePool::ALL.into_iter().zip([pages, window_pages]);
        for (pool, pages) in tables.clone().filter(|(_, pages)| !pages.is_empty()) {
            require!(
                page_count <= pages.len(),
                "{count} tokens from position {position} need {page_count} pages, not {}",
                pages.len()
            );
            let written = &pages[position / PAGE_TOKENS..page_count];
            for (index, &page) in written.iter().enumerate() {
                let taken = written[..index].contains(&page)
                    || self
                        .segments
                        .iter()
                        .any(|other| self.own_page(other, pool) == page as usize);
                require!(!taken, "page {page} would be written twice");
            }
        }
        let (first_token, table) = (self.tokens.len(), self.page_tables[0].len());
        if let Some((from, to)) = states {
            let span = Recurrence { first_token, len: count, from, to };
            for other in self.recurrences.iter().chain([&span]) {
                require!(other.from != Some(to), "state {to} would be both read and written");
                require!(
                    from != Some(other.to),
                    "state {} would be both read and written",
                    other.to
                );
            }
            let is_taken = self.recurrences.iter().any(|other| other.to == to);
            require!(!is_taken, "state {to} would be written twice");
            self.recurrences.push(span);
        }

        self.segments.extend((0..count).step_by(PAGE_TOKENS).map(|offset| Segment {
            first_token: first_token + offset,
            len: (count - offset).min(PAGE_TOKENS),
            position: position + offset,
            slot,
            table,
        }));
        self.tokens.extend_from_slice(tokens);
        for (pool, pages) in tables {
            let all = &mut self.page_tables[pool as usize];
            all.extend(pages.iter().take(page_count));
            all.resize(table + page_count, Self::NO_PAGE);
        }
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

    /// All spans' page tables, end to end. Both pools' are equally long.
    pub fn page_tables(&self, pool: PagePool) -> &[u32] {
        &self.page_tables[pool as usize]
    }

    /// The spans that have states, in the order of their tokens. A recurrent op runs only when
    /// that is all of them.
    pub fn recurrences(&self) -> &[Recurrence] {
        &self.recurrences
    }

    /// The ascending indices of the tokens that want an output.
    pub fn outputs(&self) -> &[u32] {
        &self.outputs
    }

    /// The target rows of [`Op::SetRows`].
    pub fn row_indices(&self) -> &[u32] {
        &self.row_indices
    }

    /// A segment's page table from position 0; the last page is its own. With a window, those
    /// before the page of [`Segment::first_visible`] must not be read.
    pub fn pages(&self, segment: &Segment, pool: PagePool) -> &[u32] {
        &self.page_tables(pool)[segment.table..=segment.table + segment.page_index()]
    }

    /// The page that a segment writes.
    pub fn own_page(&self, segment: &Segment, pool: PagePool) -> usize {
        self.page_tables(pool)[segment.table + segment.page_index()] as usize
    }

    /// Each token's position.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.segments.iter().flat_map(|segment| segment.position..segment.position + segment.len)
    }

    /// How many rows of a buffer this batch uses.
    pub fn rows(&self, rows: Rows) -> usize {
        used_rows(rows, self.tokens.len(), self.outputs.len())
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
        let (mut has_full, mut widest, mut has_states) = (false, None, false);
        for op in &program.ops()[ops.clone()] {
            match op.cache().map(|id| &program.caches()[id.0].shape) {
                Some(CacheShape::Full(_)) => has_full = true,
                Some(CacheShape::Window(_, window)) => widest = widest.max(Some(*window)),
                Some(CacheShape::State(_)) => has_states = true,
                None => {}
            }
            let (what, count, beyond) = match op {
                Op::Embed(Embed { table, .. }) => {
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
        if has_full {
            self.check_pages(None, capacity)?;
        }
        if widest.is_some() {
            self.check_pages(widest, capacity)?;
        }
        if has_states { self.check_states(capacity.states) } else { Ok(()) }
    }

    fn check_pages(&self, window: Option<usize>, capacity: Capacity) -> Result<()> {
        let pool = PagePool::of(window);
        let count = capacity.pages_in(pool).min(Self::NO_PAGE as usize);
        for span in self.segments.chunk_by(|a, b| a.slot == b.slot) {
            let first = span[0].first_visible(window) / PAGE_TOKENS;
            let beyond = first_beyond(&self.pages(&span[span.len() - 1], pool)[first..], count);
            require!(beyond != Some(Self::NO_PAGE), "a span lacks pages of the {pool:?} pool");
            require!(
                beyond.is_none(),
                "page {} is not among the {count} reserved",
                beyond.unwrap_or(0)
            );
            let (slot, slots) = (span[0].slot, capacity.slots);
            require!(slot < slots, "slot {slot} is not among the {slots} reserved");
        }
        Ok(())
    }

    fn check_states(&self, count: usize) -> Result<()> {
        let covered: usize = self.recurrences.iter().map(|span| span.len).sum();
        require!(covered == self.tokens.len(), "a span names no states for the recurrent ops");
        for state in self.recurrences.iter().flat_map(|span| [span.from, Some(span.to)]).flatten() {
            require!(state < count, "state {state} is not among the {count} reserved");
        }
        Ok(())
    }
}

fn first_beyond(ids: &[u32], count: usize) -> Option<u32> {
    ids.iter().copied().find(|&id| id as usize >= count)
}
