// IQ3_S. Rest: d. Body: 64 bytes that index a grid of four magnitudes, 8 bytes of the indices' ninth
// bits, 32 bytes of signs, and a nibble for each run's scale.

struct self_Raw {
    indices: vec2<u32>,
    ninths: Short,
    signs: u32,
    scales: u32,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_two_words(block, run % 8u * 2u), self_bytes(block, 64u + run % 8u),
        self_word(block, 18u + run % 8u), self_word(block, 26u), self_d(block));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let ninths = vec4(byte_of(raw.ninths));
    let low_indices = bytes_of(raw.indices.x) | ((ninths << vec4(8u, 7u, 6u, 5u)) & vec4(256u));
    let high_indices = bytes_of(raw.indices.y) | ((ninths << vec4(4u, 3u, 2u, 1u)) & vec4(256u));
    let low = with_signs(grid_words(SELF_GRID + low_indices), nibbles_of(raw.signs));
    let high = with_signs(grid_words(SELF_GRID + high_indices), nibbles_of(raw.signs >> 16u));
    let step = (raw.scales >> (run % 8u * 4u)) & 15u;
    return Run(low, high, vec2(from_f16(bits_of(raw.d)) * f32(1u + 2u * step)), vec2(0.0));
}
