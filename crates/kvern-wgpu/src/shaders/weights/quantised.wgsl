// A quantised matrix unpacks to a `Run`, and a matvec multiplies that by bytes or by f16.

alias self_Input = array<vec4<u32>, 3>;

fn self_values(raw: self_Raw, index: u32) -> Values {
    let run = self_unpack(raw, index);
    var values: Values;
    for (var i = 0u; i < 4u; i++) { // unrolled
        values[i] = fma(signed_bytes(run.low[i]), run.scale.xxxx, run.offset.xxxx);
        values[i + 4u] = fma(signed_bytes(run.high[i]), run.scale.yyyy, run.offset.yyyy);
    }
    return values;
}

// `input` is a run of bytes, as `product/handover.wgsl` describes.
fn self_dot(run: Run, input: self_Input) -> f32 {
    let facts = bitcast<vec4<f32>>(input[2]);
    let codes = vec2(dot_bytes(run.low, input[0]), dot_bytes(run.high, input[1]));
    return fma(dot(codes, run.scale), facts.x, dot(run.offset, facts.yz));
}
