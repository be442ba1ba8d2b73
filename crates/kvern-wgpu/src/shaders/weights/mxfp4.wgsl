// MXFP4. Rest: the exponent of the scale. Body: 32 nibbles, each an FP4 number.

struct self_Raw {
    exponent: Short,
    codes: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run);
    return self_Raw(self_short(block.rest), self_vector(block, 0u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    // 2^(exponent - 128). The two lowest are subnormal, and count as zero.
    let scale = bitcast<f32>((max(byte_of(raw.exponent), 1u) - 1u) << 23u);
    let codes = fp4_codes(raw.codes);
    return Run(codes[0], codes[1], vec2(scale), vec2(-FP4_CENTRE * scale));
}
