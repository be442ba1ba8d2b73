// Q4_K. Body: 16 bytes of scales, then 32 bytes of nibbles for each two runs.

fn self_unpack(row: u32, run: u32) -> Run {
    let body = self_block(row, run / 8u).body;
    let index = run % 8u;
    let line = k_scale_and_offset(self_vector(body), index);
    let codes = body + 16u + index / 2u * 32u;
    let shift = index % 2u * 4u;
    let low = nibbles(self_vector(codes), shift);
    let high = nibbles(self_vector(codes + 16u), shift);
    return Run(low, high, line.xx, line.yy);
}
