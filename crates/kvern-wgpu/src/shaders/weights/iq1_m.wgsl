// IQ1_M. Body: 32 bytes that index a grid of eight values; a nibble for each index, with its top
// three bits and the sign of its offset; and four times 16 bits, each with the three-bit scales of
// two runs' halves and a nibble of d.

struct self_Raw {
    indices: u32,
    fields: Short,
    scales: vec2<u32>,
}

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run / 8u);
    return self_Raw(self_word(block, run % 8u), self_bytes(block, 32u + run % 8u * 2u),
        self_two_words(block, 12u));
}

// The offset changes within half a run, so it goes into the codes. They count in IQ1_DELTA, which
// is an eighth, and are one too high: eight times the value, plus 2 where the offset is positive.
fn self_eighths(indices: vec4<u32>, fields: vec4<u32>) -> vec4<u32> {
    const_assert IQ1_DELTA == 0.125;
    let raised = select(vec4(0x02020202u), vec4(0u), fields >= vec4(8u));
    return ((grid_words(indices) << vec4(3u)) & vec4(0xf8f8f8f8u)) | raised;
}

fn self_unpack(raw: self_Raw, run: u32) -> Run {
    let fields = nibbles_of(bits_of(raw.fields));
    let indices = SELF_GRID + (bytes_of(raw.indices) | ((fields & vec4(7u)) << vec4(8u)));
    let d_nibbles = (raw.scales.xxyy >> vec4(12u, 28u, 12u, 28u)) & vec4(15u);
    let d = from_f16(dot(d_nibbles, vec4(0x1u, 0x10u, 0x100u, 0x1000u)));
    let word = select(raw.scales.x, raw.scales.y, run % 8u >= 4u);
    let shift = run / 2u % 2u * 16u + run % 2u * 6u;
    let steps = (vec2(word) >> vec2(shift, shift + 3u)) & vec2(7u);
    let scale = IQ1_DELTA * d * vec2<f32>(1u + 2u * steps);
    return grouped_run(self_eighths(indices, fields),
        self_eighths(indices + SELF_GRID_ENTRIES, fields), scale, -scale);
}
