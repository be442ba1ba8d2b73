// What the kernels over weights share. They take a row in runs of 32 values.

// Some consecutive rows of a matrix.
struct Part {
    start: u32, // in bytes
    row_bytes: u32,
    rows: u32,
    first_row: u32, // in the whole matrix
    matrix_rows: u32,
    first_group: u32, // the workgroups along x that work on it
    end_group: u32,
    padding: u32,
}

struct Params {
    first_part: Part,
    second_part: Part,
    third_part: Part,
    columns: u32,
    runs: u32, // in a row, rounded up
    tokens: u32,
    combine: u32, // what becomes of the value that an output holds
    team: u32, // the threads that share a row in a matvec
}

var<immediate> params: Params;

// The byte addresses of a block's two pieces.
struct Block {
    body: u32,
    rest: u32,
}

alias Values = array<vec4<f32>, 8>;
