// Q5_0. Rest: d, 32 fifth bits. Body: 32 nibbles. Codes are centred on 16.

fn self_unpack(row: u32, run: u32) -> Run {
    let block = self_block(row, run);
    let d = from_f16(self_short(block.rest));
    let words = self_vector(block.body);
    let low = nibbles(words, 0u) | fifth_bits(self_short(block.rest + 2u));
    let high = nibbles(words, 4u) | fifth_bits(self_short(block.rest + 4u));
    return Run(low, high, vec2(d), vec2(-16.0 * d));
}
