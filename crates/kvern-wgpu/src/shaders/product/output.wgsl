// The output of one matrix. Tiles may reach beyond its rows and tokens, and that part is dropped.

var<storage, read_write> self_output: array<f32>; // [tokens, matrix rows]

fn self_owns(group: u32) -> bool {
    return group >= params.self_part.first_group && group < params.self_part.end_group;
}

fn self_place(token: u32, row: u32) -> u32 {
    return token * params.self_part.matrix_rows + params.self_part.first_row + row;
}

// Apart from `self_store`, so that a kernel can have many of these loads in flight.
fn self_held(token: u32, row: u32) -> f32 {
    if params.combine == REPLACE || token >= params.tokens || row >= params.self_part.rows {
        return 0.0;
    }
    return self_output[self_place(token, row)];
}

fn self_store(token: u32, row: u32, value: f32) {
    if token < params.tokens && row < params.self_part.rows {
        self_output[self_place(token, row)] = value;
    }
}
