// Rows of published blocks. A thread puts together one byte at a time.

fn target_byte(block: u32, offset: u32) -> u32 {
    if offset - TARGET_SCALE_OFFSET < 2u {
        return target_scales[block] >> (8u * (offset - TARGET_SCALE_OFFSET));
    }
    if TARGET_RULE == POLAR && offset == TARGET_RESIDUAL_OFFSET {
        return target_scales[block] >> 16u;
    }
    let index = offset - TARGET_CODES_OFFSET;
    if index >= TARGET_BLOCK * TARGET_BITS / 8u {
        return 0u;
    }
    let codes = block * TARGET_BLOCK;
    if TARGET_IN_HALVES {
        return target_codes[codes + index] | (target_codes[codes + index + 16u] << 4u);
    }
    var byte = 0u;
    for (var i = 0u; i < 8u; i++) {
        let bit = 8u * index + i;
        byte |= ((target_codes[codes + bit / TARGET_BITS] >> (bit % TARGET_BITS)) & 1u) << i;
    }
    return byte;
}

fn target_store(row: u32, first: u32) {
    target_rotate(CHUNK, false);
    target_quantize();
    let blocks = (params.width + TARGET_BLOCK - 1u) / TARGET_BLOCK;
    let start = (row * blocks + first / TARGET_BLOCK) * TARGET_BLOCK_BYTES;
    let bytes = min(CHUNK / TARGET_BLOCK, blocks - first / TARGET_BLOCK) * TARGET_BLOCK_BYTES;
    for (var i = thread; i < bytes; i += THREADS) {
        target_put(start + i, 0u, 8u, target_byte(i / TARGET_BLOCK_BYTES, i % TARGET_BLOCK_BYTES));
    }
}
