// Q6_K. Body: 128 bytes of nibbles, 64 of upper bit pairs, and a signed scale for each 16 values.
// Rest: d. Each four runs share 64 bytes of the nibbles and 32 of the pairs.

fn self_unpack(row: u32, run: u32) -> Run {
    let block = self_block(row, run / 8u);
    let index = run % 8u;
    let lower = block.body + index / 4u * 64u + index % 2u * 32u;
    let upper = block.body + 128u + index / 4u * 32u;
    var halves: array<vec4<u32>, 2>;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let pairs = (self_vector(upper + 16u * i) >> vec4(index % 4u * 2u)) & vec4(0x03030303u);
        halves[i] = nibbles(self_vector(lower + 16u * i), (index & 2u) * 2u) | (pairs << vec4(4u));
    }
    let scales = signed_bytes(self_short(block.body + 192u + 2u * index)).xy;
    let scale = from_f16(self_short(block.rest)) * scales;
    return Run(halves[0], halves[1], scale, -32.0 * scale);
}
