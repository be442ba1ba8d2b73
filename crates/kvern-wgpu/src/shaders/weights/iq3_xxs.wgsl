// IQ3_XXS. Rest: d. Body: 64 bytes that index a grid of four magnitudes, and then a word for each
// run, with seven signs for each eight values and a four-bit scale.

struct self_Raw {
    indices: vec2<u32>,
    signs_and_scale: u32,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_two_words(block, run % 8u * 2u), self_word(block, 16u + run % 8u),
        self_d(block));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let low = grid_words(SELF_GRID + bytes_of(raw.indices.x));
    let high = grid_words(SELF_GRID + bytes_of(raw.indices.y));
    let scale = 0.5 * from_f16(bits_of(raw.d)) * (0.5 + f32(raw.signs_and_scale >> 28u));
    return signed_run(vec4(low.xz, high.xz), vec4(low.yw, high.yw),
        packed_signs(raw.signs_and_scale), vec2(scale));
}
