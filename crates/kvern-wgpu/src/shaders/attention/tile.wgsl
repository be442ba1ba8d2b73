// What a segment attends to, as tiles of up to a page: its sequence's pages in order, and then,
// where a side is sealed, the sinks, which are masked in the first page.

struct Tile {
    page: u32,
    position: u32, // of row 0
    first_row: u32,
    end_row: u32,
    is_open: bool, // a sealed side has it in f16
    is_sinks: bool,
}

const HAS_SINKS = KEY_FAMILY == SEALED || VALUE_FAMILY == SEALED;

var<storage> slots: array<vec4<u32>>;
var<storage, read_write> partials: array<vec4<f32>>; // [partial][PARTIAL_COLUMNS / 4]
var<storage, read_write> softmaxes: array<vec2<f32>>; // [partial]: highest score, total weight

fn tile_count() -> u32 {
    return page_index() + 1u + u32(HAS_SINKS && page_index() > 0u);
}

fn tile_at(index: u32) -> Tile {
    if index > page_index() {
        return Tile(batch[segment.table], 0u, 0u, SINK_TOKENS, true, true);
    }
    let is_open = index == page_index();
    let first_row = select(0u, SINK_TOKENS, HAS_SINKS && index == 0u && !is_open);
    let end_row = select(PAGE_TOKENS, segment.position % PAGE_TOKENS + segment.len, is_open);
    return Tile(batch[segment.table + index], index * PAGE_TOKENS, first_row, end_row, is_open, false);
}

fn masked(scores: vec4<f32>, tile: Tile, row: u32, positions: vec4<u32>) -> vec4<f32> {
    let is_inside = row >= tile.first_row && row < tile.end_row;
    return select(vec4(MASKED), scores, (vec4(tile.position + row) <= positions) & vec4(is_inside));
}

// Both products have one shape. A thread has four lanes, which are rows of keys or columns of
// values, and sums along the other axis eight steps at a time: [half][lane][step].
alias Octet = array<mat4x4<f32>, 2>;

// Adds four steps. `sums` is [lane][query], `cached` [lane][step] and `operands` [step][query].
fn accumulate(sums: mat4x4<f32>, cached: mat4x4<f32>, operands: mat4x4<f32>) -> mat4x4<f32> {
    return mat4x4(multiply_add(operands, cached[0], sums[0]), multiply_add(operands, cached[1], sums[1]),
        multiply_add(operands, cached[2], sums[2]), multiply_add(operands, cached[3], sums[3]));
}

// sums[lane][query] + values[lane][query] * factors[lane]
fn add_scaled(sums: mat4x4<f32>, values: mat4x4<f32>, factors: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(sums[0] + values[0] * factors.x, sums[1] + values[1] * factors.y,
        sums[2] + values[2] * factors.z, sums[3] + values[3] * factors.w);
}

// Multiplies each of the four vectors by `factors`.
fn rescaled(sums: mat4x4<f32>, factors: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(sums[0] * factors, sums[1] * factors, sums[2] * factors, sums[3] * factors);
}

fn repeated(vector: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(vector, vector, vector, vector);
}

// Where a page's rows have one scale for the whole window, it goes on the weight. Otherwise each
// strip's values take their own.
fn coded_values(tile: Tile, lane: u32, octet: u32) -> Octet {
    let levels = value_levels(tile, lane / 8u, lane % 8u, octet);
    if VALUE_HAS_ONE_SCALE {
        return levels;
    }
    return Octet(rescaled(levels[0], value_scales(tile, lane / 8u, 2u * octet)),
        rescaled(levels[1], value_scales(tile, lane / 8u, 2u * octet + 1u)));
}

fn dense_values(tile: Tile, lane: u32, octet: u32) -> Octet {
    var rows: Octet;
    for (var i = 0u; i < 8u; i++) { // unrolled
        rows[i / 4u][i % 4u] = value_quad(tile, 8u * octet + i, lane);
    }
    return Octet(transpose(rows[0]), transpose(rows[1]));
}

fn dense_keys(tile: Tile, lane: u32, octet: u32) -> Octet {
    var rows: Octet;
    for (var i = 0u; i < 8u; i++) { // unrolled
        rows[i % 2u][i / 2u] = key_quad(tile, 4u * lane + i / 2u, 2u * octet + i % 2u);
    }
    return rows;
}
