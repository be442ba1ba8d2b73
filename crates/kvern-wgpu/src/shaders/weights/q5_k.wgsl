// Q5_K. Body: a vector of scales, two that hold a fifth bit for each run, then nibbles as in Q4_K.

struct self_Raw {
    header: vec4<u32>,
    fifths: Pair,
    codes: Pair,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_vector(block, 0u), self_pair(block, 1u),
        self_pair(block, 3u + (run & 6u)));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let line = k_scale_and_offset(raw.header, run % 8u);
    var halves: Pair;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let fifths = (raw.fifths[i] >> vec4(run % 8u)) & vec4(0x01010101u);
        halves[i] = nibbles(raw.codes[i], run % 2u * 4u) | (fifths << vec4(4u));
    }
    return Run(halves[0], halves[1], line.xx, line.yy);
}
