// Q3_K. Body: two vectors that hold a third bit for each run, then bit pairs as in Q2_K. Codes are
// centred on 4. Rest: a six-bit scale for each 16 values, as 8 bytes of nibbles and 4 of pairs; d.

struct self_Raw {
    thirds: Pair,
    codes: Pair,
    low_scales: Short,
    high_scales: Short,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_pair(block, 0u), self_pair(block, 2u + (run & 4u) / 2u),
        self_short(block.rest + run % 4u * 2u), self_short(block.rest + 8u + run % 2u * 2u),
        self_short(block.rest + 12u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    var halves: Pair;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let thirds = (raw.thirds[i] >> vec4(run % 8u)) & vec4(0x01010101u);
        halves[i] = bit_pairs(raw.codes[i], run) | (thirds << vec4(2u));
    }
    let low = (bits_of(raw.low_scales) >> (run & 4u)) & 0x0f0fu;
    let high = (bits_of(raw.high_scales) >> (run & 6u)) & 0x0303u;
    let scale = from_f16(bits_of(raw.d)) * (vec2<f32>(bytes_of(low | (high << 4u)).xy) - 32.0);
    return Run(halves[0], halves[1], scale, -4.0 * scale);
}
