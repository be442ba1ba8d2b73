// Q4_K. Body: a vector of scales, then two vectors of nibbles for each two runs.

struct self_Raw {
    header: vec4<u32>,
    codes: Pair,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_vector(block, 0u), self_pair(block, 1u + run / 2u % 4u * 2u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let line = k_scale_and_offset(raw.header, run % 8u);
    let shift = run % 2u * 4u;
    return Run(nibbles(raw.codes[0], shift), nibbles(raw.codes[1], shift), line.xx, line.yy);
}
