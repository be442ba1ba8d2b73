// IQ2_XS. Rest: d. Body: for each eight values, nine bits that index a grid of magnitudes and seven
// signs; then a nibble for the scale of each 16 values.

struct self_Raw {
    codes: vec2<u32>,
    scales: Short,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_two_words(block, run % 8u * 2u), self_bytes(block, 64u + run % 8u),
        self_d(block));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let indices = SELF_GRID + ((raw.codes.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(511u));
    let signs = even_signs((raw.codes.xxyy >> vec4(9u, 25u, 9u, 25u)) & vec4(127u));
    return signed_run(grid_words(indices), grid_words(indices + SELF_GRID_ENTRIES), signs,
        iq2_scales(raw.d, byte_of(raw.scales)));
}
