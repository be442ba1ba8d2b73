// Q5_K. Body: 16 bytes of scales, 32 that hold a fifth bit for each run, then nibbles as in Q4_K.

fn self_unpack(row: u32, run: u32) -> Run {
    let body = self_block(row, run / 8u).body;
    let index = run % 8u;
    let line = k_scale_and_offset(self_vector(body), index);
    var halves: array<vec4<u32>, 2>;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let fifths = (self_vector(body + 16u + 16u * i) >> vec4(index)) & vec4(0x01010101u);
        let words = self_vector(body + 48u + index / 2u * 32u + 16u * i);
        halves[i] = nibbles(words, index % 2u * 4u) | (fifths << vec4(4u));
    }
    return Run(halves[0], halves[1], line.xx, line.yy);
}
