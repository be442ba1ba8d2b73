// One thread's share of a matvec.

fn self_sums(group: vec2<u32>) -> Sums {
    let first_row = (group.x - params.self_part.first_group) * GROUP_ROWS + 4u * (thread / TEAM);
    var sums = Sums();
    for (var first = 0u; first < params.runs; first += TEAM) {
        // Without a branch, so that compilers can start the next loads early.
        let wanted = first + thread % TEAM;
        let run = min(wanted, params.runs - 1u);
        var raw: array<self_Raw, 4>;
        for (var row = 0u; row < 4u; row++) { // unrolled
            raw[row] = self_fetch(min(first_row + row, params.self_part.rows - 1u), run);
        }
        let runs = array(self_unpack(raw[0], run), self_unpack(raw[1], run),
            self_unpack(raw[2], run), self_unpack(raw[3], run));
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
