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
    first_bias: u32,
}

struct Params {
    first_part: Part,
    second_part: Part,
    third_part: Part,
    columns: u32,
    runs: u32, // in a row, rounded up
    tokens: u32,
    combine: u32, // what becomes of the value that an output holds
    normalises: u32, // whether the activations still lack their norm's factor
    epsilon: f32,
}

var<immediate> params: Params;

// Where a block's two pieces start, in bytes; an aligned body counts vectors.
struct Block {
    body: u32,
    rest: u32,
}

// Two bytes, still in the word that they came in.
struct Short {
    word: u32,
    shift: u32,
}

fn bits_of(bytes: Short) -> u32 {
    return (bytes.word >> bytes.shift) & 0xffffu;
}

alias Pair = array<vec4<u32>, 2>;
alias Values = array<vec4<f32>, 8>;
