// NVFP4. Rest: an unsigned E4M3 scale for each 16 values. Body: 8 bytes of FP4 numbers for each 16
// values, of which the first eight are the low nibbles.

struct self_Raw {
    scales: Short,
    codes: vec4<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 2u);
    return self_Raw(self_short(block.rest + run % 2u * 2u), self_vector(block, run % 2u));
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let bytes = bytes_of(bits_of(raw.scales)).xy;
    let exponents = (bytes >> vec2(3u)) & vec2(15u);
    let mantissas = (bytes & vec2(7u)) | select(vec2(8u), vec2(0u), exponents == vec2(0u));
    let in_512ths = mantissas << (max(exponents, vec2(1u)) - 1u);
    // The NaN stands for 0, and the levels are twice the FP4 numbers.
    let halves = vec2<f32>(select(in_512ths, vec2(0u), bytes == vec2(0x7fu))) / 1024.0;
    let scale = self_scale() * halves;
    let codes = fp4_codes(raw.codes);
    return Run(vec4(codes[0].xy, codes[1].xy), vec4(codes[0].zw, codes[1].zw),
        scale, -FP4_CENTRE * scale);
}
