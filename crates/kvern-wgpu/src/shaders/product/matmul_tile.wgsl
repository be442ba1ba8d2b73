// One workgroup's tile of the portable product.

fn self_multiply(group: vec2<u32>) {
    let first_row = group.x * TILE_ROWS;
    let first_token = group.y * TILE_TOKENS;
    let unpacked = min(first_row + thread, params.self_part.rows - 1u);
    for (var run = 0u; run < params.runs; run++) {
        add_run(first_token, run, self_values(self_fetch(unpacked, run), run));
    }

    // A copy, so that the sums themselves are never indexed at run time and stay in registers.
    var totals = sums;
    for (var i = 0u; i < 64u; i++) {
        let token = first_token + thread / ROW_STEP + i / 8u * TOKEN_STEP;
        let row = first_row + thread % ROW_STEP + i % 8u * ROW_STEP;
        self_store(token, row,
            combined(self_held(token, row), totals[i / 8u][i / 4u % 2u][i % 4u]));
    }
}
