// The operands of a conversion.

struct Params {
    width: u32,
    first_row: u32,
    scatters: u32,
    row_indices: u32, // where the batch lists them
    qjl: u32,
}

var<immediate> params: Params;
var<storage> batch: array<u32>;
var<storage> source_words: array<u32>;

// The bytes from an address to the end of its word.
fn source_bytes(address: u32) -> u32 {
    return source_words[address / 4u] >> (address % 4u * 8u);
}

fn hidden_zero() -> u32 {
    return params.qjl >> 1u;
}
