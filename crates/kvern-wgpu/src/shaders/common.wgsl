// What every kernel starts with.

// The index of this thread among the workgroup's THREADS.
var<private> thread: u32;

// The floating-point storage types.
const F32 = 0u;
const F16 = 1u;
const BF16 = 2u;

// These look at bits, because shader compilers may assume that there is no NaN, and each API
// rounds to f16 in its own way.

// NaN becomes 0, and the rest is clamped to MAX_MAGNITUDE.
fn finite(value: f32) -> f32 {
    let bits = bitcast<u32>(value);
    let magnitude = bits & 0x7fffffffu;
    let clamped = (bits & 0x80000000u) | min(magnitude, MAX_MAGNITUDE_BITS);
    return bitcast<f32>(select(clamped, 0u, magnitude > 0x7f800000u));
}

// The bits of the nearest finite f16, ties to even.
fn to_f16(value: f32) -> u32 {
    let bits = bitcast<u32>(finite(value));
    let magnitude = min(bits & 0x7fffffffu, 0x477fe000u);
    let normal = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(bitcast<f32>(magnitude) * 16777216.0));
    return ((bits >> 16u) & 0x8000u) | select(normal, subnormal, magnitude < 0x38800000u);
}

// The bits of a value in a storage type.
fn to_float(ty: u32, value: f32) -> u32 {
    let bits = bitcast<u32>(finite(value));
    switch ty {
        case F16: { return to_f16(value); }
        case BF16: { return (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u; }
        default: { return bits; }
    }
}

// The f16 in the low half of a word.
fn from_f16(bits: u32) -> f32 {
    return unpack2x16float(bits).x;
}

// Four values of a 16-bit storage type.
fn from_halves(ty: u32, words: vec2<u32>) -> vec4<f32> {
    if ty == F16 {
        return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
    }
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

fn bytes_of(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu);
}

// Indexing would move the vector out of registers.
fn component(vector: vec4<f32>, index: u32) -> f32 {
    let pair = select(vector.xy, vector.zw, index >= 2u);
    return select(pair.x, pair.y, index % 2u == 1u);
}

fn total_of(values: vec4<f32>) -> f32 {
    return (values.x + values.y) + (values.z + values.w);
}

fn largest_of(values: vec4<f32>) -> f32 {
    return max(max(values.x, values.y), max(values.z, values.w));
}

// sum + matrix * vector, in four fused steps.
fn multiply_add(matrix: mat4x4<f32>, vector: vec4<f32>, sum: vec4<f32>) -> vec4<f32> {
    let low = fma(matrix[1], vector.yyyy, fma(matrix[0], vector.xxxx, sum));
    return fma(matrix[3], vector.wwww, fma(matrix[2], vector.zzzz, low));
}
