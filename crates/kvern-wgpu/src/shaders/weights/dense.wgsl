// A floating-point matrix unpacks to plain values, and a matvec multiplies those by f32 activations.

alias self_Input = array<vec4<u32>, 8>;

fn self_values(raw: self_Raw, run: u32) -> Values {
    return self_unpack(raw, run);
}

fn self_dot(run: Values, input: self_Input) -> f32 {
    var sums = vec4(0.0);
    for (var i = 0u; i < 8u; i++) { // unrolled
        sums = fma(run[i], bitcast<vec4<f32>>(input[i]), sums);
    }
    return total_of(sums);
}
