// Rows of published blocks.

fn source_level(block: u32, index: u32) -> f32 {
    let bit = select(SOURCE_BITS * index, index % 16u * 8u + index / 16u * 4u, SOURCE_IN_HALVES);
    let codes = block + SOURCE_CODES_OFFSET;
    let low = source_bytes(codes + bit / 8u) & 0xffu;
    let high = source_bytes(codes + (bit + SOURCE_BITS - 1u) / 8u);
    let code = ((low | (high << 8u)) >> (bit % 8u)) % (1u << SOURCE_BITS);
    if SOURCE_BITS == 8u {
        return f32(bitcast<i32>(code << 24u) >> 24u);
    }
    var level = SOURCE_LEVELS[code];
    if SOURCE_RULE == POLAR && params.qjl == 1u {
        let residual = f32(source_bytes(block + SOURCE_RESIDUAL_OFFSET) & 1u) - 0.5;
        level += residual * inverseSqrt(f32(SOURCE_BLOCK)) * qjl_sign(index);
    }
    return level;
}

fn source_load(row: u32, first: u32) {
    let blocks = (params.width + SOURCE_BLOCK - 1u) / SOURCE_BLOCK;
    for (var i = thread; i < CHUNK; i += THREADS) {
        let block =
            (row * blocks + min((first + i) / SOURCE_BLOCK, blocks - 1u)) * SOURCE_BLOCK_BYTES;
        let d = from_f16(source_bytes(block + SOURCE_SCALE_OFFSET));
        rotating[i] = source_level(block, i % SOURCE_BLOCK) * (d * SOURCE_GAIN);
    }
    source_rotate(CHUNK, true);
}
