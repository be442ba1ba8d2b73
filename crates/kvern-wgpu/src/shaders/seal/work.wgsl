// Keys are sealed with error feedback, by a chain of kernels with heads along y. Each head of each
// segment has scratch for them, which these offsets divide, in f32.

// [KEY_STRIDE][KEY_STRIDE]: the queries' second moments, and later the metric.
const METRIC = 0u;
// As large: the metric with only its rows rotated, and later its factors `[block][quad][row][4]`.
const FACTORS = KEY_STRIDE * KEY_STRIDE;
// [KEY_STRIDE / 4][PAGE_TOKENS][4]: the keys, centred and rotated.
const ROWS = 2u * FACTORS;
// [PAGE_TOKENS]: each key's RMS.
const SPREADS = ROWS + KEY_STRIDE * PAGE_TOKENS;

var<private> work_start: u32;

fn take_work(index: u32, group: vec3<u32>) {
    thread = index;
    head = group.y;
    take_segment(group.z);
    work_start = (group.z * KV_HEADS + head) * (SPREADS + PAGE_TOKENS);
}

// The dimension that RoPE turns with this one.
fn partner(column: u32) -> u32 {
    return select(select(column, column - PAIRS, column < 2u * PAIRS), column + PAIRS,
        column < PAIRS);
}
