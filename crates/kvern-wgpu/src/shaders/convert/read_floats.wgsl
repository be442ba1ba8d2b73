// Rows of f32, f16 or bf16. Beyond the width they are zero.

fn source_value(row: u32, column: u32) -> f32 {
    if column >= params.width {
        return 0.0;
    }
    let bits = source_bytes((row * params.width + column) * (SOURCE_BITS / 8u));
    return select(from_halves(SOURCE_FLOAT, vec2(bits)).x, bitcast<f32>(bits), SOURCE_FLOAT == F32);
}

fn source_load(row: u32, first: u32) {
    for (var i = thread; i < CHUNK; i += THREADS) {
        rotating[i] = finite(source_value(row, first + i));
    }
}
