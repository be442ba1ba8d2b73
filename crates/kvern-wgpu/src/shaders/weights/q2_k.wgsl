// Q2_K. Body: a vector with a scale and a minimum for each 16 values, then two vectors of bit pairs
// for each four runs. Rest: d, the minimums' d.

struct self_Raw {
    codes: Pair,
    scales: Short,
    d: array<Short, 2>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    let scales = self_short(self_body_address(block) + run % 8u * 2u);
    let d = array(self_short(block.rest), self_short(block.rest + 2u));
    return self_Raw(self_pair(block, 1u + (run & 4u) / 2u), scales, d);
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let fields = vec4<f32>(nibbles_of(bits_of(raw.scales)));
    return Run(bit_pairs(raw.codes[0], run), bit_pairs(raw.codes[1], run),
        from_f16(bits_of(raw.d[0])) * fields.xz, -from_f16(bits_of(raw.d[1])) * fields.yw);
}
