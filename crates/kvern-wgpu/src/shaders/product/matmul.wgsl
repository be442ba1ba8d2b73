// The portable product for many tokens, in f32.
//
// A workgroup takes TILE_ROWS rows and TILE_TOKENS tokens, one run at a time. Each thread unpacks
// one row's run into workgroup memory, and then sums 8 rows for 8 tokens.

var<storage> prepared: array<vec4<f32>>; // [tokens][8][runs]

const ROW_STEP = TILE_ROWS / 8u; // between a thread's rows
const TOKEN_STEP = TILE_TOKENS / 8u;

var<workgroup> weight_tile: array<array<vec4<f32>, TILE_ROWS>, 8>;
var<workgroup> input_tile: array<array<vec4<f32>, TILE_TOKENS>, 8>;
var<private> sums: array<array<vec4<f32>, 2>, 8>; // [token][row]

fn add_run(first_token: u32, run: u32, weights: Values) {
    workgroupBarrier();
    for (var quad = 0u; quad < 8u; quad++) { // unrolled
        weight_tile[quad][thread] = weights[quad];
    }
    let loaded = input_row(first_token + thread % TILE_TOKENS);
    for (var i = 0u; i < 4u; i++) { // unrolled
        let quad = 4u * (thread / TILE_TOKENS) + i;
        input_tile[quad][thread % TILE_TOKENS] = prepared[(8u * loaded + quad) * params.runs + run];
    }
    workgroupBarrier();

    for (var quad = 0u; quad < 8u; quad++) {
        let low = four_rows(quad, thread % ROW_STEP);
        let high = four_rows(quad, thread % ROW_STEP + 4u * ROW_STEP);
        for (var token = 0u; token < 8u; token++) { // unrolled
            let input = input_tile[quad][thread / ROW_STEP + token * TOKEN_STEP];
            sums[token][0] = multiply_add(low, input, sums[token][0]);
            sums[token][1] = multiply_add(high, input, sums[token][1]);
        }
    }
}

fn four_rows(quad: u32, first: u32) -> mat4x4<f32> {
    return transpose(mat4x4(weight_tile[quad][first], weight_tile[quad][first + ROW_STEP],
        weight_tile[quad][first + 2u * ROW_STEP], weight_tile[quad][first + 3u * ROW_STEP]));
}
