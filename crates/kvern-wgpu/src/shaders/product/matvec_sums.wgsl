// One thread's share of a matvec.

alias self_Input = array<vec4<u32>, SELF_INPUT_VECTORS>;

// `start` is the first vector of a token's activations.
fn self_load_input(start: u32, run: u32) -> self_Input {
    var input: self_Input;
    for (var i = 0u; i < SELF_INPUT_VECTORS; i++) { // unrolled
        let at = start + i * self_runs() + run;
        if SELF_IS_DENSE {
            input[i] = prepared[at];
        } else {
            input[i] = rounded[at];
        }
    }
    return input;
}

// Adds one run of this thread's four rows, if the rows have such a run. `starts` has the first
// vector of each token's activations.
fn self_add_run(earlier: Sums, group: u32, wanted: u32, starts: vec4<u32>) -> Sums {
    let first_row = group * GROUP_ROWS + 4u * (thread / TEAM);
    // Without a branch, so that compilers can start the next loads early.
    let run = min(wanted, self_runs() - 1u);
    var raw: array<self_Raw, 4>;
    for (var row = 0u; row < 4u; row++) { // unrolled
        raw[row] = self_fetch(min(first_row + row, params.self_part.rows - 1u), run);
    }
    let runs = array(self_unpack(raw[0], run), self_unpack(raw[1], run),
        self_unpack(raw[2], run), self_unpack(raw[3], run));
    var sums = earlier;
    for (var token = 0u; token < TOKENS; token++) { // unrolled for speed
        let input = self_load_input(starts[token], run);
        let products = vec4(self_dot(runs[0], input), self_dot(runs[1], input),
            self_dot(runs[2], input), self_dot(runs[3], input));
        sums[token] += select(vec4(0.0), products, wanted == run);
        if !SELF_IS_DENSE {
            sums[TOKENS][token] += select(0.0, bitcast<f32>(input[2].w), wanted == run);
        }
    }
    return sums;
}

fn self_sums(group: vec2<u32>) -> Sums {
    let tokens = min(group.y * TOKENS + vec4(0u, 1u, 2u, 3u), vec4(params.tokens - 1u));
    let starts = tokens * SELF_INPUT_VECTORS * self_runs();
    var sums = Sums();
    for (var first = 0u; first < self_runs(); first += TEAM) {
        sums = self_add_run(sums, group.x, first + thread % TEAM, starts);
    }
    return sums;
}

// The product of this thread's row and token. Rounded activations still lack their norm's factor.
fn self_total(sums: Sums) -> f32 {
    let totals = own_totals(sums);
    let factor = inverseSqrt(totals.y / f32(self_columns()) + abs(params.epsilon));
    return totals.x * select(factor, 1.0, SELF_IS_DENSE || params.epsilon < 0.0);
}
