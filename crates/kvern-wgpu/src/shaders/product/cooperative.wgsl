// The product for many tokens on cooperative matrices: f16 factors, f32 sums.
//
// A workgroup takes TILE_ROWS rows and TILE_TOKENS tokens, two runs at a time. Its subgroups form
// a grid over the tile, and each holds its share of the sums as square fragments. The next two
// runs are fetched into registers while the present ones are multiplied. `weight_cells` and
// `input_cells` have a line of PITCH values for each row and each token.

var<storage> prepared: array<vec4<u32>>; // [tokens][runs][4], in f16
var<storage> row_scales: array<f32>; // [tokens]

const SUBGROUPS_ACROSS = TILE_ROWS / (ROW_FRAGMENTS * FRAGMENT);

var<workgroup> finished: array<f32, SUBGROUPS * FRAGMENT * FRAGMENT>;

alias Sums = array<array<SumFragment, ROW_FRAGMENTS>, TOKEN_FRAGMENTS>;
alias Inputs = array<vec4<u32>, INPUT_LOADS>;

fn fetch_inputs(first_token: u32, first_run: u32) -> Inputs {
    var inputs: Inputs;
    for (var i = 0u; i < INPUT_LOADS; i++) { // unrolled
        let token = input_row(first_token + (i * THREADS + thread) / 8u);
        let vector = min(4u * first_run + thread % 8u, 4u * params.runs - 1u);
        inputs[i] = prepared[4u * token * params.runs + vector];
    }
    return inputs;
}

// A row with an odd number of runs ends with half a step, whose other half must add nothing.
fn place_inputs(inputs: Inputs, first_run: u32) {
    let is_inside = first_run + thread % 8u / 4u < params.runs;
    for (var i = 0u; i < INPUT_LOADS; i++) { // unrolled
        let at = (i * THREADS + thread) / 8u * PITCH + thread % 8u * 8u;
        let words = select(vec4(0u), inputs[i], is_inside);
        input_put(at, bitcast<vec4<f16>>(words.xy));
        input_put(at + 4u, bitcast<vec4<f16>>(words.zw));
    }
}

// A small tile has fewer runs of weights than there are threads.
fn has_weight_run(index: u32) -> bool {
    return THREADS <= 2u * TILE_ROWS || index < 2u * TILE_ROWS;
}

fn place_weights(index: u32, values: Values) {
    for (var quad = 0u; quad < 8u; quad++) { // unrolled
        weight_put(index / 2u * PITCH + index % 2u * 32u + 4u * quad, vec4<f16>(values[quad]));
    }
}

// The first token and the first row of this subgroup's share of the tile.
fn corner() -> vec2<u32> {
    let cell = vec2(subgroup / SUBGROUPS_ACROSS, subgroup % SUBGROUPS_ACROSS);
    return cell * vec2(TOKEN_FRAGMENTS, ROW_FRAGMENTS) * FRAGMENT;
}

fn multiply_tiles(sums: ptr<function, Sums>) {
    for (var depth = 0u; depth < DEPTH_FRAGMENTS; depth++) { // unrolled for speed
        const LINE = PITCH / CELL;
        let first = corner() * LINE + depth * FRAGMENT / CELL;
        var inputs: array<LeftFragment, TOKEN_FRAGMENTS>;
        for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unrolled
            inputs[t] = coopLoadT<LeftFragment>(&input_cells[first.x + t * FRAGMENT * LINE], LINE);
        }
        for (var r = 0u; r < ROW_FRAGMENTS; r++) { // unrolled
            let weights =
                coopLoad<RightFragment>(&weight_cells[first.y + r * FRAGMENT * LINE], LINE);
            for (var t = 0u; t < TOKEN_FRAGMENTS; t++) { // unrolled
                (*sums)[t][r] = coopMultiplyAdd(inputs[t], weights, (*sums)[t][r]);
            }
        }
    }
}
