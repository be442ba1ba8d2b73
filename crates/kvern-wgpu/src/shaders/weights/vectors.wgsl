// Fetching from blocks whose bodies are whole 16-byte vectors.

var<storage> self_weights: array<vec4<u32>>;

// An unaligned fetch can reach past the last row, for bytes that it then drops.
fn self_word(index: u32) -> u32 {
    return self_weights[min(index / 4u, arrayLength(&self_weights) - 1u)][index % 4u];
}

fn self_body_address(block: Block) -> u32 {
    return select(block.body, 16u * block.body, SELF_ALIGNED);
}

fn self_vector(block: Block, index: u32) -> vec4<u32> {
    if SELF_ALIGNED {
        return self_weights[block.body + index];
    }
    let address = block.body + 16u * index;
    let i = address / 4u;
    let low = vec4(self_word(i), self_word(i + 1u), self_word(i + 2u), self_word(i + 3u));
    let high = vec4(low.yzw, self_word(i + 4u));
    let shift = address % 4u * 8u;
    return (low >> vec4(shift)) | ((high << vec4(31u - shift)) << vec4(1u));
}

fn self_pair(block: Block, index: u32) -> Pair {
    return Pair(self_vector(block, index), self_vector(block, index + 1u));
}

fn self_short(address: u32) -> Short {
    let word = self_weights[address / 16u][address / 4u % 4u];
    let shift = address % 4u * 8u;
    if SELF_ALIGNED || shift < 24u {
        return Short(word, shift);
    }
    return Short((word >> 24u) | (self_word(address / 4u + 1u) << 8u), 0u);
}
