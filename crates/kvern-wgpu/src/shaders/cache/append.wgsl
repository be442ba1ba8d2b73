// Applies any norms and RoPE, stores keys and values, and prepares the queries for attention. Along
// x are a segment's tokens, and along y a token's units: each query, then the keys, then the values.
// A unit of keys is whole heads and whole blocks, so no workgroup reads what another turns.

var<storage, read_write> keys: array<f32>; // [tokens, KV_HEADS, HEAD_SIZE]
var<storage> values: array<f32>;
var<storage> head_norms: array<f32>; // [queries', keys'][HEAD_SIZE]
var<storage, read_write> slots: array<u32>;
var<storage, read_write> staged: array<u32>;

var<private> token: u32;
var<private> position: u32;

fn key_at(head: u32, column: u32) -> f32 {
    if head >= KV_HEADS || column >= HEAD_SIZE {
        return 0.0;
    }
    return keys[(token * KV_HEADS + head) * HEAD_SIZE + column];
}

fn value_at(head: u32, column: u32) -> f32 {
    if head >= KV_HEADS || column >= HEAD_SIZE {
        return 0.0;
    }
    return values[(token * KV_HEADS + head) * HEAD_SIZE + column];
}

fn given_at(is_query: bool, at: u32) -> f32 {
    if is_query {
        return queries[at];
    }
    return keys[at];
}

fn replace(is_query: bool, at: u32, value: f32) {
    if is_query {
        queries[at] = value;
    } else {
        keys[at] = value;
    }
}

fn normalise(is_query: bool, start: u32) {
    var squares = 0.0;
    for (var column = thread; column < HEAD_SIZE; column += THREADS) {
        let value = given_at(is_query, start + column);
        squares += value * value;
    }
    offer_sum(0u, vec4(squares));
    workgroupBarrier();
    let epsilon = select(KEY_EPSILON, QUERY_EPSILON, is_query);
    let factor = inverseSqrt(take_sum(0u).x / f32(HEAD_SIZE) + epsilon);
    for (var column = thread; column < HEAD_SIZE; column += THREADS) {
        let weight = head_norms[u32(!is_query) * HEAD_SIZE + column];
        replace(is_query, start + column, given_at(is_query, start + column) * factor * weight);
    }
    storageBarrier();
    workgroupBarrier();
}

// Turns consecutive heads of the queries or of the keys. Whatever the pairing, pair i ends up in
// dimensions i and i + PAIRS, so whole heads are read into `rotating` before any is written.
fn turn(is_query: bool, first_head: u32, heads: u32) {
    for (var i = 0u; HAS_HEAD_NORMS && i < heads; i++) {
        normalise(is_query, (first_head + i) * HEAD_SIZE);
    }
    const DIVISOR = max(PAIRS, 1u);
    const ROUND_HEADS = ROTATING_COLUMNS / (2u * DIVISOR);
    for (var first = first_head; first < first_head + heads; first += ROUND_HEADS) {
        let pairs = min(ROUND_HEADS, first_head + heads - first) * PAIRS;
        for (var i = thread; i < pairs; i += THREADS) {
            let pair = i % DIVISOR;
            let dimensions =
                select(vec2(pair, pair + PAIRS), vec2(2u * pair, 2u * pair + 1u), ADJACENT);
            let at = (first + i / DIVISOR) * HEAD_SIZE + dimensions;
            let angle = params.turns + 2u * (token * PAIRS + pair);
            let cosine = bitcast<f32>(batch[angle]);
            let sine = bitcast<f32>(batch[angle + 1u]);
            let given = vec2(given_at(is_query, at.x), given_at(is_query, at.y));
            rotating[2u * i] = given.x * cosine - given.y * sine;
            rotating[2u * i + 1u] = given.x * sine + given.y * cosine;
        }
        storageBarrier();
        for (var i = thread; i < pairs; i += THREADS) {
            let at = (first + i / DIVISOR) * HEAD_SIZE + i % DIVISOR;
            replace(is_query, at, rotating[2u * i]);
            replace(is_query, at + PAIRS, rotating[2u * i + 1u]);
        }
    }
    storageBarrier();
    workgroupBarrier();
}

fn store_open(index: u32, word: u32) {
    if is_whole_page() {
        staged[index] = word;
    } else {
        slots[index] = word;
    }
}

// One query is kept for each row of a page, from which the keys' metric is fitted.
fn keep_query(query: u32) {
    let start = kept_query_row(position % PAGE_TOKENS) / 4u;
    for (var pair = thread; pair < KEY_STRIDE / 2u; pair += THREADS) {
        let high = to_f16(query_at(query, 2u * pair + 1u));
        store_open(start + pair, to_f16(query_at(query, 2u * pair)) | (high << 16u));
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) thread_id: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(num_subgroups) subgroup_count: u32,
    @builtin(subgroup_invocation_id) member_id: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    take_place(thread_id, subgroup_id, subgroup_count, member_id);
    take_segment(group.z);
    if group.x >= segment.len {
        return;
    }
    token = segment.first_token + group.x;
    position = segment.position + group.x;

    const HEADS = KV_HEADS * GROUP;
    if group.y >= HEADS + KEY_UNIT_COUNT {
        value_store((group.y - HEADS - KEY_UNIT_COUNT) * VALUE_UNIT_HEADS);
    } else if group.y >= HEADS {
        head = (group.y - HEADS) * KEY_UNIT_HEADS;
        turn(false, token * KV_HEADS + head, min(KEY_UNIT_HEADS, KV_HEADS - head));
        key_store(head);
    } else {
        head = group.y / GROUP;
        let query = token * GROUP + group.y % GROUP;
        turn(true, token * HEADS + group.y, 1u);
        if KEY_FAMILY == SEALED && group.y % GROUP == position % GROUP {
            keep_query(query);
        }
        rotate_query(query);
    }
}
