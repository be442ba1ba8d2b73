// The decode kernel's products over runs of codes, in f16, for `kv4` keys and values. One lookup
// gives the levels of both codes in a byte, and one instruction does two products. A run's 32
// products are summed in f16, and the runs in f32.

// Levels are divided by this, so that none is above 1.
const LEVEL_UNIT = 128.0;
// What keeps the sum of a run finite.
const LARGEST_OPERAND = 2000.0;

var<workgroup> level_pairs: array<vec2<f16>, 256>; // by byte
// The rotated queries by column, and then the weights by row, with the rows' scales as bytes.
var<workgroup> operands: array<vec4<f16>, KEY_STRIDE + PAGE_TOKENS>;

fn prepare_runs() {
    key_fill_table();
    workgroupBarrier();
    for (var i = thread; i < 256u; i += THREADS) {
        let levels = vec2(key_table[i % 16u], key_table[i / 16u]);
        level_pairs[i] = vec2<f16>(levels / LEVEL_UNIT);
    }
}

fn place_rotated_queries(column: u32, values: vec4<f32>) {
    operands[column] = vec4<f16>(clamp(values, vec4(-LARGEST_OPERAND), vec4(LARGEST_OPERAND)));
}

fn place_coded_weights(tile: Tile, row: u32, weight: vec4<f32>) {
    let scale = f32(extractBits(value_facts[row / 4u], row % 4u * 8u, 8u));
    operands[KEY_STRIDE + row] = vec4<f16>(weight * scale);
}

// [lane][query], in units of LEVEL_UNIT.
fn run_products(words: key_Run, first: u32) -> mat4x4<f32> {
    var sums: array<vec4<f16>, 4>;
    for (var octet = 0u; octet < 4u; octet++) { // unrolled for speed
        for (var byte = 0u; byte < 4u; byte++) { // unrolled for speed
            let low = operands[first + 8u * octet + byte];
            let high = operands[first + 8u * octet + byte + 4u];
            for (var lane = 0u; lane < 4u; lane++) { // unrolled
                let levels = level_pairs[unpack4xU8(words[octet][lane])[byte]];
                sums[lane] = fma(high, levels.yyyy, fma(low, levels.xxxx, sums[lane]));
            }
        }
    }
    return mat4x4(vec4<f32>(sums[0]), vec4<f32>(sums[1]), vec4<f32>(sums[2]), vec4<f32>(sums[3]));
}

// Without the rows' scales.
fn score_run(words: key_Run, strip: u32) -> mat4x4<f32> {
    return run_products(words, 32u * strip) * LEVEL_UNIT;
}

fn add_value_run(earlier: mat4x4<f32>, tile: Tile, words: value_Run, lane: u32) -> mat4x4<f32> {
    let products = run_products(words, KEY_STRIDE + thread / 32u * 32u);
    return add_scaled(earlier, products, vec4(LEVEL_UNIT * value_unit()));
}
