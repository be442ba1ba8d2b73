// The parameters of a kernel over up to three matrices.

// Some consecutive rows of a matrix.
struct Part {
    start: u32, // in bytes
    row_bytes: u32,
    rows: u32,
    first_row: u32, // in the whole matrix
    matrix_rows: u32,
    first_group: u32, // of the workgroups along x that work on it
    first_bias: u32,
    scale: f32, // NVFP4's, for the whole matrix
}

struct Params {
    first_part: Part,
    second_part: Part,
    third_part: Part,
    columns: u32,
    runs: u32, // in a row, rounded up
    tokens: u32,
    combine: u32, // what becomes of the value that an output holds
    epsilon: f32, // of the activations' norm; negative if they have none
    first_tile: u32, // of tokens, where a product takes several dispatches
}

var<immediate> params: Params;
