// IQ4_XS. Rest: d; a six-bit scale for each run, as 2 bytes of pairs and 4 of nibbles. Body: a
// vector of nibbles for each run, as in IQ4_NL.

struct self_Raw {
    d: Short,
    high_scales: Short,
    low_scales: Short,
    codes: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_short(block.rest), self_short(block.rest + 2u),
        self_short(block.rest + 4u + (run & 4u) / 2u), self_vector(block, run % 8u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let low = (bits_of(raw.low_scales) >> (run % 4u * 4u)) & 15u;
    let high = (bits_of(raw.high_scales) >> (run % 8u * 2u)) & 3u;
    return uneven_run(raw.codes, from_f16(bits_of(raw.d)) * (f32(low | (high << 4u)) - 32.0));
}
