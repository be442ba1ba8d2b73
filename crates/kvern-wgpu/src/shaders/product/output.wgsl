// The output of one matrix. Tiles may reach beyond its rows and tokens, and that part is dropped.

var<storage, read_write> self_output: array<f32>; // [tokens, matrix rows]

fn self_owns(group: u32) -> bool {
    let groups = (params.self_part.rows + PART_GROUP_ROWS - 1u) / PART_GROUP_ROWS;
    return group >= params.self_part.first_group && group < params.self_part.first_group + groups;
}

fn self_place(token: u32, row: u32) -> u32 {
    return token * params.self_part.matrix_rows + params.self_part.first_row + row;
}

// What the product meets, with any bias. Apart from `self_store`, so that a kernel can have many of
// these loads in flight.
fn self_held(token: u32, row: u32) -> f32 {
    var bias = 0.0;
    if HAS_BIAS {
        bias = biases[params.self_part.first_bias + min(row, params.self_part.rows - 1u)];
    }
    if params.combine == REPLACE || token >= params.tokens || row >= params.self_part.rows {
        return bias;
    }
    return bias + self_output[self_place(token, row)];
}

fn self_store(token: u32, row: u32, value: f32) {
    if token < params.tokens && row < params.self_part.rows {
        self_output[self_place(token, row)] = value;
    }
}
