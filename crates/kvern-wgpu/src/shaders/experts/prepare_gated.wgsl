// The activations to prepare are hidden values. The input has a row of gate products for each pair,
// and then its row of up products.

fn input_quad(pair: u32, quad: u32) -> vec4<f32> {
    let gates = stored_quad(2u * pair, quad);
    let ups = stored_quad(2u * pair + 1u, quad);
    return vec4(gated(gates.x, ups.x), gated(gates.y, ups.y),
        gated(gates.z, ups.z), gated(gates.w, ups.w));
}
