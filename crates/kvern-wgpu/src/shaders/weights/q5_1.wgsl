// Q5_1. Rest: d, a minimum, 32 fifth bits. Body: 32 nibbles.

struct self_Raw {
    d: Short,
    minimum: Short,
    fifths: array<Short, 2>,
    codes: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run);
    let fifths = array(self_short(block.rest + 4u), self_short(block.rest + 6u));
    return self_Raw(self_short(block.rest), self_short(block.rest + 2u),
        fifths, self_vector(block, 0u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let low = nibbles(raw.codes, 0u) | fifth_bits(bits_of(raw.fifths[0]));
    let high = nibbles(raw.codes, 4u) | fifth_bits(bits_of(raw.fifths[1]));
    return Run(low, high, vec2(from_f16(bits_of(raw.d))), vec2(from_f16(bits_of(raw.minimum))));
}
