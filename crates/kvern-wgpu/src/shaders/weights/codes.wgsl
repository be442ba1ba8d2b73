// The form that all quantised types unpack to, and the steps that several of them share.

// Value i of a half of the run is scale * code + offset, with signed bytes as codes.
struct Run {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: vec2<f32>,
    offset: vec2<f32>,
}

fn nibbles(words: vec4<u32>, shift: u32) -> vec4<u32> {
    return (words >> vec4(shift)) & vec4(0x0f0f0f0fu);
}

// A run's two bits of bytes that four runs share.
fn bit_pairs(words: vec4<u32>, run: u32) -> vec4<u32> {
    return (words >> vec4(run % 4u * 2u)) & vec4(0x03030303u);
}

// The IQ4 levels of each byte's low nibble. Each of its bits in turn halves the choice, for all
// bytes at once.
fn uneven_levels(words: vec4<u32>) -> vec4<u32> {
    var choices: array<vec4<u32>, 16>;
    for (var i = 0u; i < 16u; i++) { // unrolled
        choices[i] = vec4(u32(i32(IQ4_LEVELS[i]) & 0xff) * 0x01010101u);
    }
    for (var bit = 0u; bit < 4u; bit++) { // unrolled
        let mask = ((words >> vec4(bit)) & vec4(0x01010101u)) * 0xffu;
        for (var i = 0u; i < 8u; i++) { // unrolled
            if i < (8u >> bit) {
                choices[i] = (choices[2u * i] & ~mask) | (choices[2u * i + 1u] & mask);
            }
        }
    }
    return choices[0];
}

fn uneven_run(codes: vec4<u32>, scale: f32) -> Run {
    return Run(uneven_levels(codes), uneven_levels(codes >> vec4(4u)), vec2(scale), vec2(0.0));
}

// Moves bit i of 16 to bit 4 of byte i.
fn fifth_bits(bits: u32) -> vec4<u32> {
    return (nibbles_of(bits) * 0x02040810u) & vec4(0x10101010u);
}

fn nibbles_of(bits: u32) -> vec4<u32> {
    return (vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
}

// Moves bit i of each nibble to the lowest bit of byte i.
fn spread_bits(nibbles: vec4<u32>) -> vec4<u32> {
    return (nibbles * 0x00204081u) & vec4(0x01010101u);
}

// Negates byte i of each word where its nibble has bit i. No byte may be zero, or it would carry.
fn with_signs(magnitudes: vec4<u32>, signs: vec4<u32>) -> vec4<u32> {
    let ones = spread_bits(signs);
    return (magnitudes ^ (ones * 0xffu)) + ones;
}

// Seven stored signs gain an eighth, which makes the number of negative values even.
fn even_signs(seven: vec4<u32>) -> vec4<u32> {
    return seven | ((countOneBits(seven) & vec4(1u)) << vec4(7u));
}

// The signs of a run's four groups of eight, from the low 28 bits of a word.
fn packed_signs(word: u32) -> vec4<u32> {
    return even_signs((vec4(word) >> vec4(0u, 7u, 14u, 21u)) & vec4(127u));
}

// A run of four groups of eight codes, from each group's first word and its second.
fn grouped_run(firsts: vec4<u32>, seconds: vec4<u32>, scale: vec2<f32>, offset: vec2<f32>) -> Run {
    return Run(vec4(firsts.x, seconds.x, firsts.y, seconds.y),
        vec4(firsts.z, seconds.z, firsts.w, seconds.w), scale, offset);
}

// The same from magnitudes, and a byte of signs for each group.
fn signed_run(firsts: vec4<u32>, seconds: vec4<u32>, signs: vec4<u32>, scale: vec2<f32>) -> Run {
    return grouped_run(with_signs(firsts, signs & vec4(15u)),
        with_signs(seconds, signs >> vec4(4u)), scale, vec2(0.0));
}

// The scales of an IQ2 run's halves, from a nibble for each.
fn iq2_scales(d: Short, byte: u32) -> vec2<f32> {
    return 0.25 * from_f16(bits_of(d)) * (0.5 + vec2<f32>(nibbles_of(byte).xy));
}

// What `fp4_codes` adds to each level, so that no byte borrows from its neighbour.
const FP4_CENTRE = 16.0;

// The FP4 levels of the low nibbles, and of the high ones. Three bits count the magnitudes
// 0, 1, 2, 3, 4, 6, 8 and 12, and the fourth is the sign.
fn fp4_codes(words: vec4<u32>) -> Pair {
    // A magnitude fits in its nibble, so all eight of a word are worked out at once.
    let from_four = (words >> vec4(2u)) & vec4(0x11111111u);
    let sevens = from_four & words & (words >> vec4(1u));
    let magnitudes = (words & vec4(0x77777777u)) + (words & (from_four * 3u)) + 2u * sevens;
    var codes: Pair;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let negative = (words >> vec4(4u * i + 3u)) & vec4(0x01010101u);
        let raised = nibbles(magnitudes, 4u * i) | vec4(0x10101010u);
        codes[i] = (raised ^ (negative * 31u)) + negative;
    }
    return codes;
}

// The scale and offset of one of the eight runs of a Q4_K or Q5_K block, from its first 16 bytes.
fn k_scale_and_offset(header: vec4<u32>, run: u32) -> vec2<f32> {
    let bytes = header.yzw >> vec3(run % 4u * 8u);
    let early = bytes.xy & vec2(63u);
    let late = (vec2(bytes.z, bytes.z >> 4u) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    let product = unpack2x16float(header.x) * vec2<f32>(select(early, late, run >= 4u));
    return vec2(product.x, -product.y);
}

fn signed_bytes(word: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn dot_bytes(a: vec4<u32>, b: vec4<u32>) -> f32 {
    return f32(dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z)
        + dot4I8Packed(a.w, b.w));
}
