// What the unpack routines ask about a matrix. `experts/stack.wgsl` answers the same for an expert.

fn self_start() -> u32 {
    return params.self_part.start;
}

fn self_columns() -> u32 {
    return params.columns;
}

fn self_runs() -> u32 {
    return params.runs;
}

fn self_scale() -> f32 {
    return params.self_part.scale;
}
