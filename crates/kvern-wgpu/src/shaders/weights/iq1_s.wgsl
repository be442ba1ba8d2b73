// IQ1_S. Rest: d. Body: 32 bytes that index a grid of eight values, and then 16 bits for each run:
// the top three bits of its four indices, a three-bit scale, and the sign of its offset.

struct self_Raw {
    indices: u32,
    fields: Short,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_word(block, run % 8u), self_bytes(block, 32u + run % 8u * 2u),
        self_d(block));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let fields = bits_of(raw.fields);
    let tops = (vec4(fields) >> vec4(0u, 3u, 6u, 9u)) & vec4(7u);
    let indices = SELF_GRID + (bytes_of(raw.indices) | (tops << vec4(8u)));
    let scale = from_f16(bits_of(raw.d)) * f32(1u + 2u * ((fields >> 12u) & 7u));
    let offset = scale * select(IQ1_DELTA, -IQ1_DELTA, fields >= 0x8000u);
    return grouped_run(grid_words(indices), grid_words(indices + SELF_GRID_ENTRIES),
        vec2(scale), vec2(offset));
}
