// Q8_0. Rest: d. Body: 32 signed bytes.

struct self_Raw {
    d: Short,
    low: vec4<u32>,
    high: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run);
    return self_Raw(self_short(block.rest), self_vector(block, 0u), self_vector(block, 1u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    return Run(raw.low, raw.high, vec2(from_f16(bits_of(raw.d))), vec2(0.0));
}
