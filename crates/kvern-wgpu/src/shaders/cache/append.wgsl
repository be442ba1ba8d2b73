// Applies RoPE and stores keys and values. Along x are a segment's tokens, and along y the units
// of a token: the queries of each KV head, then the keys, then the values. A unit of keys is whole
// heads and whole blocks, so no workgroup reads what another turns.

var<storage, read_write> queries: array<f32>; // [tokens, KV_HEADS, GROUP, HEAD_SIZE]
var<storage, read_write> keys: array<f32>; // [tokens, KV_HEADS, HEAD_SIZE]
var<storage> values: array<f32>;
var<storage, read_write> slots: array<u32>;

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

// Turns consecutive heads of the queries or of the keys.
fn turn(is_query: bool, first_head: u32, heads: u32) {
    for (var i = thread; i < heads * PAIRS; i += THREADS) {
        let pair = i % max(PAIRS, 1u);
        let dimensions = select(vec2(pair, pair + PAIRS), vec2(2u * pair, 2u * pair + 1u), ADJACENT);
        let at = (first_head + i / max(PAIRS, 1u)) * HEAD_SIZE + dimensions;
        let angle = params.turns + 2u * (token * PAIRS + pair);
        let cosine = bitcast<f32>(batch[angle]);
        let sine = bitcast<f32>(batch[angle + 1u]);
        let rotation = mat2x2(cosine, sine, -sine, cosine);
        if is_query {
            let turned = rotation * vec2(queries[at.x], queries[at.y]);
            queries[at.x] = turned.x;
            queries[at.y] = turned.y;
        } else {
            let turned = rotation * vec2(keys[at.x], keys[at.y]);
            keys[at.x] = turned.x;
            keys[at.y] = turned.y;
        }
    }
    storageBarrier();
}

// The slot keeps one query for each row of the open page, for encoders with error feedback.
fn keep_query(head: u32) {
    let query = ((token * KV_HEADS + head) * GROUP + position % GROUP) * HEAD_SIZE;
    let row = head * PAGE_TOKENS + position % PAGE_TOKENS;
    let start = (segment.slot * SLOT_BYTES + KEPT_QUERIES) / 4u + row * KEY_STRIDE / 2u;
    for (var pair = thread; pair < KEY_STRIDE / 2u; pair += THREADS) {
        var word = 0u;
        for (var column = 2u * pair; column < min(2u * pair + 2u, HEAD_SIZE); column++) {
            word |= to_f16(queries[query + column]) << (column % 2u * 16u);
        }
        slots[start + pair] = word;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    take_segment(group.z);
    if group.x >= segment.len {
        return;
    }
    token = segment.first_token + group.x;
    position = segment.position + group.x;

    if group.y < KV_HEADS {
        turn(true, (token * KV_HEADS + group.y) * GROUP, GROUP);
        if KEY_FAMILY == SEALED && !is_whole_page() {
            keep_query(group.y);
        }
    } else if group.y < KV_HEADS + KEY_UNIT_COUNT {
        let head = (group.y - KV_HEADS) * KEY_UNIT_HEADS;
        turn(false, token * KV_HEADS + head, min(KEY_UNIT_HEADS, KV_HEADS - head));
        key_store(head);
    } else {
        value_store((group.y - KV_HEADS - KEY_UNIT_COUNT) * VALUE_UNIT_HEADS);
    }
}
