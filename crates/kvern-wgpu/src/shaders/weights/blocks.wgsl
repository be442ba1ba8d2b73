// Finding and fetching the blocks of one weight matrix.
//
// A block is a body of whole 16-byte vectors, and a few other bytes before or after it. In a
// mapped file these lie as GGUF has them, at any address. In an aligned matrix each row holds all
// its bodies and then all the rest, so a body takes vector loads.

var<storage> self_weights: array<vec4<u32>>;

fn self_block(row: u32, index: u32) -> Block {
    let start = params.self_part.start + row * params.self_part.row_bytes;
    if SELF_ALIGNED {
        let bodies = params.columns / SELF_BLOCK_VALUES * SELF_BODY_BYTES;
        let rest = bodies + index * (SELF_BLOCK_BYTES - SELF_BODY_BYTES);
        return Block(start + index * SELF_BODY_BYTES, start + rest);
    }
    let block = start + index * SELF_BLOCK_BYTES;
    return Block(block + SELF_BODY_START, block + select(0u, SELF_BODY_BYTES, SELF_BODY_START == 0u));
}

// An unaligned fetch can reach past the last row, for bytes that it then drops.
fn self_word(index: u32) -> u32 {
    return self_weights[min(index / 4u, arrayLength(&self_weights) - 1u)][index % 4u];
}

// The 16 bytes at an address.
fn self_vector(address: u32) -> vec4<u32> {
    if SELF_ALIGNED {
        return self_weights[address / 16u];
    }
    let i = address / 4u;
    let low = vec4(self_word(i), self_word(i + 1u), self_word(i + 2u), self_word(i + 3u));
    let high = vec4(low.yzw, self_word(i + 4u));
    let shift = address % 4u * 8u;
    return (low >> vec4(shift)) | ((high << vec4(31u - shift)) << vec4(1u));
}

// The 2 bytes at an address.
fn self_short(address: u32) -> u32 {
    let shift = address % 4u * 8u;
    let low = self_weights[address / 16u][address / 4u % 4u] >> shift;
    if SELF_ALIGNED {
        return low & 0xffffu;
    }
    return (low | ((self_word(address / 4u + 1u) << (31u - shift)) << 1u)) & 0xffffu;
}
