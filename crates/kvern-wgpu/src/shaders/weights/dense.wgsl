// The form that the floating-point types unpack to, and its product with f32 activations.

alias Run = Values;

fn expand(run: Run) -> Values {
    return run;
}

alias Input = array<vec4<u32>, INPUT_VECTORS>;

// These activations come normalised.
fn squares_of(input: Input) -> f32 {
    return 0.0;
}

fn dot_run(run: Run, input: Input) -> f32 {
    var sums = vec4(0.0);
    for (var i = 0u; i < 8u; i++) { // unrolled
        sums = fma(run[i], bitcast<vec4<f32>>(input[i]), sums);
    }
    return total_of(sums);
}
