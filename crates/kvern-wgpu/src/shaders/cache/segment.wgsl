// What the kernels over a cache share. Each runs over a list of segments along z.

struct Params {
    segments: u32, // where the batch lists them
    turns: u32, // where the batch has [tokens][PAIRS][cos, sin]
    scale: f32, // on each score, for base 2
    splits: u32, // the workgroups that share one query's pages
    tokens: u32, // in the list's segments
    queries: u32, // that the rotated queries have room for, in each KV head
    window: u32, // the most positions that a token sees: 2^31 where there is no window
    pool: u32, // the words from the page table that a segment names to this cache's
    first_group: u32, // along y, where attention takes several dispatches
}

// The part of a sequence's new tokens that lies in one page.
struct Segment {
    first_token: u32,
    len: u32,
    position: u32,
    slot: u32,
    table: u32, // where the batch has the sequence's pages
    listed: u32, // the tokens before it in its list
}

var<immediate> params: Params;
var<storage> batch: array<u32>;

var<private> segment: Segment;
var<private> head: u32; // the KV head that the workgroup serves

fn take_segment(index: u32) {
    let at = params.segments + 6u * index;
    segment = Segment(batch[at], batch[at + 1u], batch[at + 2u], batch[at + 3u],
        batch[at + 4u] + params.pool, batch[at + 5u] - batch[params.segments + 5u]);
}

fn page_index() -> u32 {
    return segment.position / PAGE_TOKENS;
}

fn own_page() -> u32 {
    return batch[segment.table + page_index()];
}

// Such a segment leaves the slot's open page alone.
fn is_whole_page() -> bool {
    return segment.len == PAGE_TOKENS;
}

// Where a segment's own page lies in f16: in its slot, or if it is whole, in scratch that is laid
// out as slots. Two whole pages never start within the same PAGE_TOKENS tokens of a batch.
fn open_slot() -> u32 {
    return select(segment.slot, segment.first_token / PAGE_TOKENS, is_whole_page());
}

// The byte address of the query that is kept for a row of that page.
fn kept_query_row(row: u32) -> u32 {
    return open_slot() * SLOT_BYTES + KEPT_QUERIES + (head * PAGE_TOKENS + row) * 2u * KEY_STRIDE;
}

fn hidden_zero() -> u32 {
    return params.segments >> 31u;
}
