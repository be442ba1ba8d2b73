// Q1_0. Rest: d. Body: 128 bits in order, which stand for d where they are set, and else for -d.

struct self_Raw {
    bits: u32,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 4u);
    return self_Raw(self_word(block, run % 4u), self_d(block));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let d = from_f16(bits_of(raw.d));
    return Run(spread_bits(nibbles_of(raw.bits)), spread_bits(nibbles_of(raw.bits >> 16u)),
        vec2(2.0 * d), vec2(-d));
}
