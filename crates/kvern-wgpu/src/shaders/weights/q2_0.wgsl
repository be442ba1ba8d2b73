// Q2_0. Rest: d. Body: 64 bit pairs in order, centred on 1.

struct self_Raw {
    codes: vec2<u32>,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 2u);
    return self_Raw(self_two_words(block, run % 2u * 2u), self_d(block));
}

// Gives each of a word's 16 pairs a byte.
fn self_spread(word: u32) -> vec4<u32> {
    let bytes = bytes_of(word);
    let halves = bytes | (bytes << vec4(12u));
    return (halves | (halves << vec4(6u))) & vec4(0x03030303u);
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let d = from_f16(bits_of(raw.d));
    return Run(self_spread(raw.codes.x), self_spread(raw.codes.y), vec2(d), vec2(-d));
}
