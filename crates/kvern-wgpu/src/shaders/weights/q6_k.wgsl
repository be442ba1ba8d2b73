// Q6_K. Body: 8 vectors of nibbles, 4 of upper bit pairs, and one with a signed scale for each 16
// values. Rest: d. Each four runs share half of the nibbles and half of the pairs.

struct self_Raw {
    lower: Pair,
    upper: Pair,
    scales: Short,
    d: Short,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    let lower = self_pair(block, (run & 4u) + run % 2u * 2u);
    let upper = self_pair(block, 8u + (run & 4u) / 2u);
    let scales = self_short(self_body_address(block) + 192u + run % 8u * 2u);
    return self_Raw(lower, upper, scales, self_short(block.rest));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    var halves: Pair;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let pairs = bit_pairs(raw.upper[i], run);
        halves[i] = nibbles(raw.lower[i], (run & 2u) * 2u) | (pairs << vec4(4u));
    }
    let scale = from_f16(bits_of(raw.d)) * signed_bytes(bits_of(raw.scales)).xy;
    return Run(halves[0], halves[1], scale, -32.0 * scale);
}
