// One thread's share of a matvec.

fn self_sums(group: vec2<u32>) -> Sums {
    let first_row = (group.x - params.self_part.first_group) * group_rows() + 4u * team_of(thread);
    var sums = Sums();
    for (var first = 0u; first < params.runs; first += params.team) {
        // Without a branch, so that compilers can start the next loads early.
        let wanted = first + (thread & (params.team - 1u));
        let run = min(wanted, params.runs - 1u);
        var raw: array<self_Raw, 4>;
        for (var row = 0u; row < 4u; row++) { // unrolled
            raw[row] = self_fetch(min(first_row + row, params.self_part.rows - 1u), run);
        }
        var runs: array<Run, 4>;
        for (var row = 0u; row < 4u; row++) { // unrolled
            runs[row] = self_unpack(raw[row], run);
        }
        for (var token = 0u; token < TOKENS; token++) { // unrolled for speed
            let input = load_input(group.y * TOKENS + token, run);
            let products = vec4(dot_run(runs[0], input), dot_run(runs[1], input),
                dot_run(runs[2], input), dot_run(runs[3], input));
            sums[token] += select(vec4(0.0), products, wanted == run);
            sums[TOKENS][token] += select(0.0, squares_of(input), wanted == run);
        }
    }
    return sums;
}
