// One workgroup's tile of the product on cooperative matrices.

fn self_fetch_tile(first_row: u32, first_run: u32) -> array<self_Raw, WEIGHT_LOADS> {
    var runs: array<self_Raw, WEIGHT_LOADS>;
    for (var i = 0u; i < WEIGHT_LOADS; i++) { // unrolled
        let row = min(first_row + (i * THREADS + thread) / 2u, params.self_part.rows - 1u);
        if has_weight_run(i * THREADS + thread) {
            runs[i] = self_fetch(row, min(first_run + thread % 2u, params.runs - 1u));
        }
    }
    return runs;
}

// A fragment's layout over the threads is opaque, so it leaves through workgroup memory.
fn self_finish(fragment: SumFragment, first_token: u32, first_row: u32) {
    let start = subgroup * FRAGMENT * FRAGMENT;
    var facts: array<vec2<f32>, LANE_SUMS>;
    for (var i = 0u; i < LANE_SUMS; i++) { // unrolled
        let at = i * SUBGROUP_SIZE + member;
        let token = first_token + at / FRAGMENT;
        let held = self_held(token, first_row + at % FRAGMENT);
        facts[i] = vec2(held, row_scales[input_row(token)]);
    }
    workgroupBarrier();
    coopStoreT(fragment, &finished[start], FRAGMENT);
    workgroupBarrier();
    for (var i = 0u; i < LANE_SUMS; i++) { // unrolled
        let at = i * SUBGROUP_SIZE + member;
        let value = combined(facts[i].x, facts[i].y * finished[start + at]);
        self_store(first_token + at / FRAGMENT, first_row + at % FRAGMENT, value);
    }
}

fn self_multiply(group: vec2<u32>) {
    // A driver that chose another width gets no result, which the check of its kernels then finds.
    if subgroups != SUBGROUPS {
        return;
    }
    let first_row = group.x * TILE_ROWS;
    let first_token = group.y * TILE_TOKENS;
    var sums: Sums;
    var weights = self_fetch_tile(first_row, 0u);
    var inputs = fetch_inputs(first_token, 0u);
    for (var run = 0u; run < params.runs; run += 2u) {
        workgroupBarrier();
        place_inputs(inputs, run);
        for (var i = 0u; i < WEIGHT_LOADS; i++) { // unrolled
            if has_weight_run(i * THREADS + thread) {
                place_weights(i * THREADS + thread, self_values(weights[i], run + thread % 2u));
            }
        }
        workgroupBarrier();
        weights = self_fetch_tile(first_row, run + 2u);
        inputs = fetch_inputs(first_token, run + 2u);
        if !is_idle(first_token + corner().x) {
            multiply_tiles(&sums);
        }
    }

    let first = vec2(first_token, first_row) + corner();
    for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unrolled
        for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unrolled
            self_finish(sums[t][r], first.x + t * FRAGMENT, first.y + r * FRAGMENT);
        }
    }
}
