// IQ2_XXS. Rest: d. Body: two words for each run. The first has four indices into a grid of eight
// magnitudes, and the second has seven signs for each of those, and a four-bit scale.

struct self_Raw {
    words: vec2<u32>,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_two_words(block, run % 8u * 2u), self_d(block));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let indices = SELF_GRID + bytes_of(raw.words.x);
    return signed_run(grid_words(indices), grid_words(indices + SELF_GRID_ENTRIES),
        packed_signs(raw.words.y), iq2_scales(raw.d, raw.words.y >> 28u).xx);
}
