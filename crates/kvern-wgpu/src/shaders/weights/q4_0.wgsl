// Q4_0. Rest: d. Body: 32 nibbles, centred on 8.

struct self_Raw {
    d: Short,
    codes: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run);
    return self_Raw(self_short(block.rest), self_vector(block, 0u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let d = from_f16(bits_of(raw.d));
    return Run(nibbles(raw.codes, 0u), nibbles(raw.codes, 4u), vec2(d), vec2(-8.0 * d));
}
