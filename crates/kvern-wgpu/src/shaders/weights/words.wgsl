// Fetching from blocks whose bodies are whole words, after an f16 scale or after nothing.

var<storage> self_weights: array<u32>;

// Four bytes from any address. It can reach past the last row, and the buffer has room for that.
fn self_unaligned(address: u32) -> u32 {
    let low = self_weights[address / 4u];
    let high = self_weights[address / 4u + 1u];
    let shift = address % 4u * 8u;
    return (low >> shift) | ((high << (31u - shift)) << 1u);
}

fn self_word(block: Block, index: u32) -> u32 {
    if SELF_ALIGNED {
        return self_weights[block.body + index];
    }
    return self_unaligned(block.body + 4u * index);
}

fn self_two_words(block: Block, index: u32) -> vec2<u32> {
    return vec2(self_word(block, index), self_word(block, index + 1u));
}

// One byte of the body, or two at an even offset.
fn self_bytes(block: Block, offset: u32) -> Short {
    return Short(self_word(block, offset / 4u), offset % 4u * 8u);
}

// The f16 before the body.
fn self_d(block: Block) -> Short {
    if SELF_ALIGNED || SELF_ALIGNMENT >= 2u {
        return Short(self_weights[block.rest / 4u], block.rest % 4u * 8u);
    }
    return Short(self_unaligned(block.rest), 0u);
}
