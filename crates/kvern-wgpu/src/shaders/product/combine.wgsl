// How a product meets the value that its output holds.

var<storage> biases: array<f32>; // of all the op's matrices, end to end

const REPLACE = 0u;
const ADD = 1u;
// The output holds the gate, and the product is the up projection.
const GATE = 2u;

fn gated(gate: f32, up: f32) -> f32 {
    return activated(gate) * up;
}

fn combined(held: f32, product: f32) -> f32 {
    if params.combine == GATE {
        return gated(held, product);
    }
    return held + product;
}
