// The functions of one value, numbered as in `Activation::ALL`.
#pragma once
#include <common.cuh>

enum Activation : u32 { IDENTITY, SILU, GELU, SIGMOID, TANH, DECAY, COMPLEMENT };

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

DEVICE float activate(u32 activation, float x) {
    switch (activation) {
        case SILU:
            return x * sigmoid(x);
        case GELU:
            return x * sigmoid(1.5957692f * x * (1.0f + 0.044715f * x * x));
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
