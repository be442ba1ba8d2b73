// One thread's share of a matvec.

fn self_sums(group: vec2<u32>) -> Sums {
    let first_row = (group.x - params.self_part.first_group) * group_rows() + 4u * team_of(thread);
    var sums = Sums();
    for (var run = thread & (params.team - 1u); run < params.runs; run += params.team) {
        var runs: array<Run, 4>;
        for (var row = 0u; row < 4u; row++) { // unrolled
            runs[row] = self_unpack(min(first_row + row, params.self_part.rows - 1u), run);
        }
        for (var token = 0u; token < TOKENS; token++) { // unrolled
            let input = load_input(group.y * TOKENS + token, run);
            sums[token] += vec4(dot_run(runs[0], input), dot_run(runs[1], input),
                dot_run(runs[2], input), dot_run(runs[3], input));
        }
    }
    return sums;
}
