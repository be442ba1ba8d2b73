// One expert of a stack as a matrix, in the terms of `weights/matrix.wgsl`.

var<private> self_expert: u32;

fn self_holds(expert: u32) -> bool {
    return expert >= params.self_part.first_expert && expert < params.self_part.end_expert;
}

fn self_start() -> u32 {
    // This spares decoding one wait on memory.
    if SELF_IS_PACKED {
        let index = self_expert - params.self_part.first_expert;
        return index * params.self_part.rows * params.self_part.row_bytes;
    }
    return facts[params.self_part.places + 2u * self_expert];
}

fn self_columns() -> u32 {
    return params.self_part.columns;
}

fn self_runs() -> u32 {
    return (params.self_part.columns + 31u) / 32u;
}

fn self_scale() -> f32 {
    return bitcast<f32>(facts[params.self_part.places + 2u * self_expert + 1u]);
}

// Of any expert of the whole stack.
fn self_bias(expert: u32, row: u32) -> f32 {
    if !SELF_HAS_BIAS {
        return 0.0;
    }
    let rows = params.self_part.rows;
    return bitcast<f32>(facts[params.self_part.biases + expert * rows + min(row, rows - 1u)]);
}
