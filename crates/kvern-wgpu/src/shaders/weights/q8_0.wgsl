// Q8_0. Rest: d. Body: 32 signed bytes.

fn self_unpack(row: u32, run: u32) -> Run {
    let block = self_block(row, run);
    let d = from_f16(self_short(block.rest));
    return Run(self_vector(block.body), self_vector(block.body + 16u), vec2(d), vec2(0.0));
}
