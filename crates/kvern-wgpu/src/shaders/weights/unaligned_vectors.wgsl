// Fetching from the same blocks where they lie as in their file, at multiples of SELF_ALIGNMENT
// bytes. A fetch can reach past the last row, for bytes that it drops, and the buffer has room for that.

var<storage> self_weights: array<u32>;

fn self_body_address(block: Block) -> u32 {
    return block.body;
}

fn self_vector(block: Block, index: u32) -> vec4<u32> {
    let at = block.body / 4u + 4u * index;
    let low = vec4(self_weights[at], self_weights[at + 1u], self_weights[at + 2u],
        self_weights[at + 3u]);
    if SELF_ALIGNMENT == 4u {
        return low;
    }
    let high = vec4(low.yzw, self_weights[at + 4u]);
    if SELF_ALIGNMENT == 2u {
        return select(low, (low >> vec4(16u)) | (high << vec4(16u)), block.body % 4u != 0u);
    }
    let shift = block.body % 4u * 8u;
    return (low >> vec4(shift)) | ((high << vec4(31u - shift)) << vec4(1u));
}

fn self_pair(block: Block, index: u32) -> Pair {
    return Pair(self_vector(block, index), self_vector(block, index + 1u));
}

fn self_short(address: u32) -> Short {
    let word = self_weights[address / 4u];
    let shift = address % 4u * 8u;
    if SELF_ALIGNMENT >= 2u || shift < 24u {
        return Short(word, shift);
    }
    return Short((word >> 24u) | (self_weights[address / 4u + 1u] << 8u), 0u);
}
