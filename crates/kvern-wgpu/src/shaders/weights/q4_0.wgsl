// Q4_0. Rest: d. Body: 32 nibbles, centred on 8.

fn self_unpack(row: u32, run: u32) -> Run {
    let block = self_block(row, run);
    let d = from_f16(self_short(block.rest));
    let words = self_vector(block.body);
    return Run(nibbles(words, 0u), nibbles(words, 4u), vec2(d), vec2(-8.0 * d));
}
