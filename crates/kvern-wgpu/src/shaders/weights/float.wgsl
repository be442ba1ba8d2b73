// F32, F16 and BF16, taken as blocks of 32. An aligned row is padded with zeros to whole blocks.

alias self_Raw = array<vec4<u32>, SELF_BODY_UNITS>;

fn self_fetch(row: u32, run: u32) -> self_Raw {
    let block = self_block(row, run);
    var raw: self_Raw;
    for (var i = 0u; i < SELF_BODY_UNITS; i++) { // unrolled
        raw[i] = self_vector(block, i);
    }
    return raw;
}

fn self_unpack(raw: self_Raw, run: u32) -> Values {
    var values: Values;
    for (var i = 0u; i < 8u; i++) { // unrolled
        let words = raw[i * SELF_BODY_UNITS / 8u];
        let halves = from_halves(SELF_FLOAT, select(words.xy, words.zw, i % 2u == 1u));
        let is_inside = 32u * run + 4u * i + vec4(0u, 1u, 2u, 3u) < vec4(self_columns());
        let stored = select(halves, bitcast<vec4<f32>>(words), SELF_FLOAT == F32);
        values[i] = select(vec4(0.0), stored, is_inside | vec4(SELF_ALIGNED));
    }
    return values;
}
