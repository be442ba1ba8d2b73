// What the kernels over queries share. A KV head's queries are numbered token by token, GROUP for
// each.

// Below any real score, and far enough from f32's limit for differences to stay finite.
const NO_SCORE = -1e37f;
const MASKED = -1e38f;

// A query, or a partial result, has columns in the codes' rotated space and then plain ones, for
// dense rows and the pages' means. A type that has no use for one kind has none of it.
const QUERY_COLUMNS = KEY_ROTATED_COLUMNS + KEY_PLAIN_COLUMNS;
const PARTIAL_COLUMNS = VALUE_ROTATED_COLUMNS + VALUE_PLAIN_COLUMNS;

// The segment's queries are those from `first_query` up to `end_query`.
fn first_query() -> u32 {
    return segment.first_token * GROUP;
}

fn end_query() -> u32 {
    return (segment.first_token + segment.len) * GROUP;
}

fn positions_of(first: u32) -> vec4<u32> {
    let queries = min(first + vec4(0u, 1u, 2u, 3u), vec4(end_query() - 1u));
    return segment.position + queries / GROUP - segment.first_token;
}

// Where a query starts in the query buffer, and its result in the output.
fn start_of(query: u32) -> u32 {
    return ((query / GROUP * KV_HEADS + head) * GROUP + query % GROUP) * HEAD_SIZE;
}

// Where a query starts among the rotated ones. A workgroup may read on past its segment's last
// query, and drops what comes of that.
fn rotated_start(query: u32) -> u32 {
    return (head * params.queries + query) * QUERY_COLUMNS;
}

// Which partial result is a split's for a query.
fn partial_of(query: u32, split: u32) -> u32 {
    let listed = segment.listed * GROUP + query - first_query();
    return (head * params.tokens * GROUP + listed) * params.splits + split;
}
