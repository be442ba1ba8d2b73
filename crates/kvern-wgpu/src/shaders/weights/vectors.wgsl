// Fetching from blocks whose bodies are whole 16-byte vectors, in the aligned layout.

var<storage> self_weights: array<vec4<u32>>;

fn self_body_address(block: Block) -> u32 {
    return 16u * block.body;
}

fn self_vector(block: Block, index: u32) -> vec4<u32> {
    return self_weights[block.body + index];
}

fn self_pair(block: Block, index: u32) -> Pair {
    return Pair(self_vector(block, index), self_vector(block, index + 1u));
}

fn self_short(address: u32) -> Short {
    return Short(self_weights[address / 16u][address / 4u % 4u], address % 4u * 8u);
}
