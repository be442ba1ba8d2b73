// One thread's share of a matvec.

// The first vector of the activations of one of the workgroup's tokens.
fn self_input_start(place: RunPlace, token: u32) -> u32 {
    return place.start + min(token, place.last_token) * SELF_INPUT_VECTORS * self_runs();
}

// Adds one run of this thread's four rows, if the rows have such a run. `start` and `last_token` are
// those of a `RunPlace`.
fn self_add_run(earlier: Sums, group: u32, wanted: u32, start: u32, last_token: u32) -> Sums {
    let first_row = group * GROUP_ROWS + 4u * (thread / TEAM);
    // Without a branch, so that compilers can start the next loads early.
    let run = min(wanted, self_runs() - 1u);
    var raw: array<self_Raw, 4>;
    for (var row = 0u; row < 4u; row++) { // unrolled
        raw[row] = self_fetch(min(first_row + row, params.self_part.rows - 1u), run);
    }
    return self_add_products(earlier, raw, RunPlace(run, wanted == run, start, last_token));
}

fn self_sums(group: vec2<u32>) -> Sums {
    let start = group.y * TOKENS * SELF_INPUT_VECTORS * self_runs();
    let last_token = params.tokens - 1u - group.y * TOKENS;
    var sums = Sums();
    for (var first = 0u; first < self_runs(); first += TEAM) {
        sums = self_add_run(sums, group.x, first + thread % TEAM, start, last_token);
    }
    return sums;
}

// The product of this thread's row and token. Handed activations still lack their norm's factor.
fn self_total(sums: Sums) -> f32 {
    let totals = own_totals(sums);
    let factor = inverseSqrt(totals.y / f32(self_columns()) + abs(params.epsilon));
    return totals.x * select(factor, 1.0, SELF_IS_DENSE || params.epsilon < 0.0);
}
