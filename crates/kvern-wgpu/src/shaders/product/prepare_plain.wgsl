// The activations to prepare are the rows of the input.

fn input_quad(token: u32, quad: u32) -> vec4<f32> {
    return stored_quad(token, quad);
}
