// The functions of one value, as `Activation` in `kvern-formats` defines them.
#pragma once
#include <common.cuh>

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

DEVICE float activate(u32 activation, float x) {
    switch (activation) {
        case SILU:
            return x * sigmoid(x);
        case GELU:
            return x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
        case SIGMOID:
            return sigmoid(x);
        case TANH:
            return tanhf(x);
        case DECAY:
            return expf(-expf(x));
        case COMPLEMENT:
            return 1.0f - x;
        default:
            return x;
    }
}

// Joins a gate's value with the up matrix's, as `Gating` does.
DEVICE float join_gate(u32 gating, float limit, float gate, float up) {
    if (gating != CLAMPED_GATE) return activate(gating == GELU_GATE ? GELU : SILU, gate) * up;
    gate = fminf(gate, limit);
    return gate * sigmoid(CLAMPED_SLOPE * gate) * (clamp(up, limit) + 1.0f);
}
