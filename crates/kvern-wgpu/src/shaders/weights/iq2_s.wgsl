// IQ2_S. Rest: d. Body: 32 bytes that index a grid of eight magnitudes, 32 bytes of signs, 8 bytes
// with the indices' top two bits, and a nibble for the scale of each 16 values.

struct self_Raw {
    indices: u32,
    signs: u32,
    tops: Short,
    scales: Short,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_word(block, run % 8u), self_word(block, 8u + run % 8u),
        self_bytes(block, 64u + run % 8u), self_bytes(block, 72u + run % 8u), self_d(block));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let tops = (vec4(byte_of(raw.tops)) << vec4(8u, 6u, 4u, 2u)) & vec4(0x300u);
    let indices = SELF_GRID + (bytes_of(raw.indices) | tops);
    return signed_run(grid_words(indices), grid_words(indices + SELF_GRID_ENTRIES),
        bytes_of(raw.signs), iq2_scales(raw.d, byte_of(raw.scales)));
}
