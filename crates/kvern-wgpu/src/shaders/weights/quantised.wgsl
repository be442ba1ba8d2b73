// A quantised matrix unpacks to a `Run`, and a matvec multiplies that by 8-bit activations.

fn self_values(raw: self_Raw, index: u32) -> Values {
    let run = self_unpack(raw, index);
    var values: Values;
    for (var i = 0u; i < 4u; i++) { // unrolled
        values[i] = fma(signed_bytes(run.low[i]), run.scale.xxxx, run.offset.xxxx);
        values[i + 4u] = fma(signed_bytes(run.high[i]), run.scale.yyyy, run.offset.yyyy);
    }
    return values;
}

// A run of activations is low codes, high codes, and four f32. Those are the scale, the sums of the
// low and of the high values, and the sum of their squares before any norm.
fn self_dot(run: Run, input: array<vec4<u32>, 3>) -> f32 {
    let facts = bitcast<vec4<f32>>(input[2]);
    let codes = vec2(dot_bytes(run.low, input[0]), dot_bytes(run.high, input[1]));
    return fma(dot(codes, run.scale), facts.x, dot(run.offset, facts.yz));
}
