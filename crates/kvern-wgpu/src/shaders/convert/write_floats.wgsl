// Rows of f32, f16 or bf16.

fn target_store(row: u32, first: u32) {
    for (var i = thread; i < min(CHUNK, params.width - first); i += THREADS) {
        let address = (row * params.width + first + i) * (TARGET_BITS / 8u);
        target_put(address, 0u, TARGET_BITS, to_float(TARGET_FLOAT, rotating[i]));
    }
}
