// The kernel's ACTIVATION, as `Activation::apply` defines it. No step overflows.

const IDENTITY = 0u;
const SILU = 1u;
const GELU = 2u;
const SIGMOID = 3u;
const TANH = 4u;
const DECAY = 5u;
const COMPLEMENT = 6u;

fn sigmoid(x: f32) -> f32 {
    return select(1.0 / (1.0 + exp(min(-x, 80.0))), 0.0, x < -80.0);
}

fn activated(x: f32) -> f32 {
    // Beyond this, the functions that take it are flat.
    let near = clamp(x, -20.0, 20.0);
    switch ACTIVATION {
        case SILU: { return x * sigmoid(x); }
        case GELU: { return x * sigmoid(near * (GELU_LINEAR + GELU_CUBIC * near * near)); }
        case SIGMOID: { return sigmoid(x); }
        case TANH: { return tanh(near); }
        case DECAY: { return exp(-exp(near)); }
        case COMPLEMENT: { return 1.0 - x; }
        default: { return x; }
    }
}
