// The form that all quantised types unpack to, and its product with 8-bit activations.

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

fn expand(run: Run) -> Values {
    var values: Values;
    for (var i = 0u; i < 4u; i++) { // unrolled
        values[i] = fma(signed_bytes(run.low[i]), run.scale.xxxx, run.offset.xxxx);
        values[i + 4u] = fma(signed_bytes(run.high[i]), run.scale.yyyy, run.offset.yyyy);
    }
    return values;
}

// A run of activations: low codes, high codes, and four f32. Those are the scale, the sums of the
// low and of the high values, and the sum of their squares before any norm.
alias Input = array<vec4<u32>, INPUT_VECTORS>;

fn squares_of(input: Input) -> f32 {
    return bitcast<f32>(input[2].w);
}

fn dot_bytes(a: vec4<u32>, b: vec4<u32>) -> f32 {
    return f32(dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z)
        + dot4I8Packed(a.w, b.w));
}

fn dot_run(run: Run, input: Input) -> f32 {
    let facts = bitcast<vec4<f32>>(input[2]);
    let codes = vec2(dot_bytes(run.low, input[0]), dot_bytes(run.high, input[1]));
    return fma(dot(codes, run.scale), facts.x, dot(run.offset, facts.yz));
}
