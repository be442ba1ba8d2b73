// F32, F16 and BF16, taken as blocks of 32. An aligned row is padded with zeros to whole blocks.

fn self_unpack(row: u32, run: u32) -> Run {
    let body = self_block(row, run).body;
    var values: Values;
    for (var i = 0u; i < 4u; i++) { // unrolled
        if SELF_FLOAT == F32 {
            values[2u * i] = bitcast<vec4<f32>>(self_vector(body + 32u * i));
            values[2u * i + 1u] = bitcast<vec4<f32>>(self_vector(body + 32u * i + 16u));
        } else {
            let words = self_vector(body + 16u * i);
            values[2u * i] = from_halves(SELF_FLOAT, words.xy);
            values[2u * i + 1u] = from_halves(SELF_FLOAT, words.zw);
        }
    }
    if !SELF_ALIGNED {
        for (var i = 0u; i < 8u; i++) { // unrolled
            let columns = 32u * run + 4u * i + vec4(0u, 1u, 2u, 3u);
            values[i] = select(vec4(0.0), values[i], columns < vec4(params.columns));
        }
    }
    return values;
}
