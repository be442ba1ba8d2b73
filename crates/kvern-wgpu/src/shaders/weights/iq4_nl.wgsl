// IQ4_NL. Rest: d. Body: 32 nibbles, which pick among uneven levels.

struct self_Raw {
    d: Short,
    codes: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run);
    return self_Raw(self_short(block.rest), self_vector(block, 0u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    return uneven_run(raw.codes, from_f16(bits_of(raw.d)));
}
