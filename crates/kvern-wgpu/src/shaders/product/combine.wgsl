// How a product meets the value that its output holds.

const REPLACE = 0u;
const ADD = 1u;
// The output holds the gate, and the product is the up projection.
const GATE = 2u;

fn gated(gate: f32, up: f32) -> f32 {
    return gate / (1.0 + exp(min(-gate, 80.0))) * up;
}

fn combined(held: f32, product: f32) -> f32 {
    switch params.combine {
        case ADD: { return held + product; }
        case GATE: { return gated(held, product); }
        default: { return product; }
    }
}
