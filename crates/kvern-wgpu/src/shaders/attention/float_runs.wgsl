// The decode kernel's products over runs of codes, in f32, for any type.

fn prepare_runs() {
    key_fill_table();
    value_fill_table();
}

fn place_rotated_queries(column: u32, values: vec4<f32>) {
    queries[column] = values;
}

fn place_coded_weights(tile: Tile, row: u32, weight: vec4<f32>) {
    var scale = 1.0;
    if VALUE_HAS_ONE_SCALE {
        scale = component(value_scales(tile, 0u, row / 4u), row % 4u);
    }
    exchange[padded(row)] = weight * scale;
}

// Without the rows' scales.
fn score_run(words: key_Run, strip: u32) -> mat4x4<f32> {
    var sums = mat4x4<f32>();
    for (var octet = 0u; octet < run_octets(); octet++) {
        let codes = key_octet(words, octet);
        for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
            sums = accumulate(sums, key_levels(codes, quad),
                four_queries(32u * strip + 8u * octet + 4u * quad));
        }
    }
    return sums;
}

fn add_value_run(earlier: mat4x4<f32>, tile: Tile, words: value_Run, lane: u32) -> mat4x4<f32> {
    let part = thread / 32u;
    var sums = earlier;
    for (var i = 0u; i < run_octets() && 32u * part + 8u * i < tile.end_row; i++) {
        let codes = value_octet(words, i);
        for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
            let values = coded_values(tile, lane, codes, 4u * part + i, quad);
            sums = accumulate(sums, values, four_weights(4u * part + i, quad));
        }
    }
    return sums;
}
