//! A batch as kernels read it: one array of words, and where each table lies in it.

use kvern_formats::{PAGE_TOKENS, Rope};
use kvern_ops::gpu::{RECURRENCE_WORDS, recurrence_record, recurrences, used_rows};
use kvern_ops::{Batch, Op, PagePool, Program, Rows, Segment};

/// The longest segment that attends with the decode kernel.
pub(crate) const SHORT_SEGMENT: usize = 4;
const SEGMENT_WORDS: usize = 6;
/// The page-table entries that there is room for from the start in each pool: 8 million tokens' worth.
const PAGE_ENTRIES: usize = 1 << 16;

/// A run of words.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Table {
    pub start: usize,
    pub len: usize,
}

/// Some of the batch's segments, as `cache/segment.wgsl` reads them.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct List {
    pub start: usize,
    pub segments: usize,
    pub tokens: usize,
    /// The most tokens in a segment.
    pub longest: usize,
    /// The most full pages before a segment's own.
    pub deepest: usize,
    /// The positions up to the end of each token's segment, summed over the tokens.
    pub visible: u64,
}

impl List {
    /// The same list, for kernels that count its segments from a later one.
    pub fn skip(self, segments: usize) -> Self {
        Self { start: self.start + segments * SEGMENT_WORDS, ..self }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Tables {
    /// Starts with the tokens.
    pub words: Vec<u32>,
    pub tokens: usize,
    /// Where each token has its position.
    pub positions: usize,
    /// Where each token has the start of its sequence's page table, in the full pool.
    pub token_tables: usize,
    pub outputs: Table,
    pub row_indices: Table,
    pub short: List,
    pub long: List,
    /// The segments that complete their page.
    pub completing: List,
    /// The words from the full pool's page tables to the window pool's.
    pub to_window_pool: usize,
    /// Whole spans, as `recurrent/span.wgsl` reads them.
    pub spans: List,
    /// Where each of the plan's RoPEs has `[tokens][pairs][cos, sin]`.
    pub turns: Vec<usize>,
}

impl Tables {
    /// The size that holds any batch of a program, unless its page tables are enormous.
    pub fn usual_bytes(program: &Program, ropes: &[Rope]) -> u64 {
        let sources = program.ops().iter().filter_map(|op| match op {
            Op::SetRows { source, .. } => Some(program.buffers()[source.0].max_rows),
            _ => None,
        });
        let turns: usize = ropes.iter().map(|rope| 2 * rope.pairs()).sum();
        let for_each_token = 4 + 2 * SEGMENT_WORDS + RECURRENCE_WORDS + turns;
        let words = program.limits().tokens.saturating_mul(for_each_token) as u64;
        words
            .saturating_add((sources.max().unwrap_or(0) + 2 * PAGE_ENTRIES) as u64)
            .saturating_mul(4)
    }

    /// Lays out a batch, with the turns of those RoPEs that are `Some`.
    pub fn fill<'a>(&mut self, batch: &Batch, ropes: impl Iterator<Item = Option<&'a Rope>>) {
        self.words.clear();
        self.tokens = self.table(batch.tokens()).len;
        self.positions = self.words.len();
        self.words.extend(batch.positions().map(|position| position as u32));
        self.outputs = self.table(batch.outputs());
        self.row_indices = self.table(batch.row_indices());
        let pages = self.table(batch.page_tables(PagePool::Full)).start;
        self.to_window_pool = self.table(batch.page_tables(PagePool::Window)).start - pages;
        self.token_tables = self.words.len();
        for segment in batch.segments() {
            self.words.extend(segment.tokens().map(|_| (pages + segment.table) as u32));
        }
        self.spans = self.spans(batch);
        self.short = self.list(batch, pages, |segment| segment.len <= SHORT_SEGMENT);
        self.long = self.list(batch, pages, |segment| segment.len > SHORT_SEGMENT);
        self.completing = self.list(batch, pages, Segment::completes_page);
        self.turns.clear();
        for rope in ropes {
            self.turns.push(self.words.len());
            if let Some(rope) = rope {
                let turns = batch.positions().flat_map(|position| rope.turns(position));
                self.words.extend(turns.flatten().map(f32::to_bits));
            }
        }
    }

    /// Each segment of a list, as a list of its own.
    pub fn segments(&self, list: List) -> impl Iterator<Item = List> {
        (0..list.segments).map(move |index| {
            let start = list.skip(index).start;
            let [len, position] = [1, 2].map(|field| self.words[start + field] as usize);
            let (deepest, visible) = (position / PAGE_TOKENS, len as u64 * (position + len) as u64);
            List { start, segments: 1, tokens: len, longest: len, deepest, visible }
        })
    }

    /// How many rows of a buffer the batch uses.
    pub fn rows(&self, rows: Rows) -> usize {
        used_rows(rows, self.tokens, self.outputs.len)
    }

    fn table(&mut self, entries: &[u32]) -> Table {
        self.words.extend_from_slice(entries);
        Table { start: self.words.len() - entries.len(), len: entries.len() }
    }

    fn spans(&mut self, batch: &Batch) -> List {
        let mut list = List { start: self.words.len(), ..List::default() };
        for span in recurrences(batch) {
            self.words.extend(recurrence_record(span));
            list.segments += 1;
            list.longest = list.longest.max(span.len);
        }
        list
    }

    fn list(&mut self, batch: &Batch, pages: usize, wanted: impl Fn(&Segment) -> bool) -> List {
        let mut list = List { start: self.words.len(), ..List::default() };
        for segment in batch.segments().iter().filter(|segment| wanted(segment)) {
            let Segment { first_token, len, position, slot, table, .. } = *segment;
            let record: [_; SEGMENT_WORDS] =
                [first_token, len, position, slot, pages + table, list.tokens];
            self.words.extend(record.map(|field| field as u32));
            list.segments += 1;
            list.tokens += len;
            list.longest = list.longest.max(len);
            list.deepest = list.deepest.max(segment.page_index());
            list.visible += len as u64 * (position + len) as u64;
        }
        list
    }
}
