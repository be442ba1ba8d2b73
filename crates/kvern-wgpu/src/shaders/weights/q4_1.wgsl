// Q4_1. Rest: d, a minimum. Body: 32 nibbles.

struct self_Raw {
    d: Short,
    minimum: Short,
    codes: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run);
    return self_Raw(self_short(block.rest), self_short(block.rest + 2u), self_vector(block, 0u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let line = vec2(from_f16(bits_of(raw.d)), from_f16(bits_of(raw.minimum)));
    return Run(nibbles(raw.codes, 0u), nibbles(raw.codes, 4u), line.xx, line.yy);
}
