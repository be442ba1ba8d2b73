// Chooses the scales and codes of the blocks in the first SELF_CHUNK columns of `rotating`, as
// `BlockFormat::quantize` does.

var<workgroup> self_codes: array<u32, SELF_CHUNK>;
// For each block: d as f16, and above it the residual bit.
var<workgroup> self_scales: array<u32, SELF_CHUNK / SELF_BLOCK>;
var<workgroup> self_octets: array<f32, SELF_CHUNK / 8u>;

// Takes the first value of largest magnitude, or else the sum.
fn self_fold(sum: f32, value: f32) -> f32 {
    if SELF_RULE == ABS_MAX || SELF_RULE == SIGNED_MAX {
        // By their bits. Under fast math LLVM 19 loses an `abs` here, once it knows that `sum` is 0.
        let magnitudes = bitcast<vec2<u32>>(vec2(sum, value)) & vec2(0x7fffffffu);
        return select(sum, value, magnitudes.y > magnitudes.x);
    }
    return sum + value;
}

fn self_fold_octets(squared: bool) {
    if thread < SELF_CHUNK / 8u {
        var sum = 0.0;
        for (var i = 0u; i < 8u; i++) { // unrolled
            let value = rotating[8u * thread + i];
            sum = self_fold(sum, select(value, value * value, squared));
        }
        self_octets[thread] = sum;
    }
    workgroupBarrier();
}

fn self_fold_block(block: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < SELF_BLOCK / 8u; i++) {
        sum = self_fold(sum, self_octets[block * (SELF_BLOCK / 8u) + i]);
    }
    return sum;
}

fn self_scale(folded: f32) -> f32 {
    switch SELF_RULE {
        case ABS_MAX: { return abs(folded) / 127.0; }
        // Dividing zero by -8 gives -0, whose sign is stored.
        case SIGNED_MAX: { return bitcast<f32>(bitcast<u32>(folded / 8.0) ^ 0x80000000u); }
        case RMS: { return sqrt(folded / f32(SELF_BLOCK)); }
        case LENGTH: { return max(sqrt(folded), SMALLEST_LENGTH); }
        default: { return sqrt(folded); }
    }
}

fn self_code(y: f32) -> u32 {
    if SELF_RULE == ABS_MAX {
        return bitcast<u32>(i32(sign(y) * min(floor(abs(y) + 0.5), 127.0))) & 0xffu;
    }
    if SELF_RULE == SIGNED_MAX {
        return u32(clamp(y + 8.5, 0.0, 15.0));
    }
    var code = 0u;
    for (var i = 0u; i < SELF_CUT_COUNT; i++) { // unrolled
        code += u32(select((SELF_CUTS[i] < y), (SELF_CUTS[i] <= y), SELF_RULE == LENGTH));
    }
    return code;
}

fn self_quantize() {
    self_fold_octets(SELF_RULE != ABS_MAX && SELF_RULE != SIGNED_MAX);
    for (var column = thread; column < SELF_CHUNK; column += THREADS) {
        let unbounded = self_scale(self_fold_block(column / SELF_BLOCK));
        let d = clamp(unbounded, -65504.0, 65504.0);
        let is_zero = select((abs(d) < 1.1754944e-38), (d <= SMALLEST_LENGTH), SELF_RULE == POLAR);
        let y = rotating[column] * select(1.0 / (d * SELF_GAIN), 0.0, is_zero);
        let code = select(self_code(y), 0u, SELF_RULE == RMS && is_zero);
        self_codes[column] = code;
        if column % SELF_BLOCK == 0u {
            self_scales[column / SELF_BLOCK] = to_f16(unbounded);
        }
        if SELF_RULE == POLAR {
            rotating[column] = (y - SELF_LEVELS[code]) * qjl_sign(column);
        }
    }
    workgroupBarrier();
    if SELF_RULE == POLAR {
        self_fold_octets(false);
        if thread < SELF_CHUNK / SELF_BLOCK {
            self_scales[thread] |= u32(self_fold_block(thread) >= 0.0) << 16u;
        }
        workgroupBarrier();
    }
}
