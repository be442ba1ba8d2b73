// A short causal convolution. The grid is `[groups of columns][groups of tokens][sequences]`.
#include <activation.cuh>
#include <recurrent/states.cuh>

struct Convolve {
    States states;  // [taps - 1][width], oldest first
    const float* input;
    const float* taps;  // [taps][width]
    float* output;
    u32 width, padding;
};

constexpr u32 OWN_TOKENS = 8;

KERNEL(convolve, Convolve) {
    start_next_kernel();
    const Recurrence span = p.states.recurrences[blockIdx.z];
    const u32 column = min(blockIdx.x * blockDim.x + threadIdx.x, p.width - 1), first = OWN_TOKENS * blockIdx.y,
              kept = CONSTANT(taps) - 1;
    float taps[MAX_TAPS];
    UNROLL for (u32 tap = 0; tap < MAX_TAPS; tap++) {
        if (tap <= kept) taps[tap] = p.taps[tap * p.width + column];
    }
    wait_for_inputs();
    if (first >= span.len || blockIdx.x * blockDim.x + threadIdx.x >= p.width) return;

    // The state's rows, and then the tokens'.
    const float* state = p.states.from(span);
    const auto row = [&](u32 index) {
        if (index >= kept) return p.input[u64(span.first_token + index - kept) * p.width + column];
        return state ? state[index * p.width + column] : 0.0f;
    };
    float rows[OWN_TOKENS + MAX_TAPS - 1], last[MAX_TAPS - 1];
    UNROLL for (u32 i = 0; i < OWN_TOKENS + MAX_TAPS - 1; i++) {
        if (i < OWN_TOKENS + kept && first + i < span.len + kept) rows[i] = row(first + i);
    }
    UNROLL for (u32 i = 0; i < MAX_TAPS - 1; i++) {
        if (i < kept && first == 0) last[i] = row(span.len + i);
    }
    UNROLL for (u32 token = 0; token < OWN_TOKENS; token++) {
        if (first + token >= span.len) break;
        float sum = 0.0f;
        UNROLL for (u32 tap = 0; tap < MAX_TAPS; tap++) {
            if (tap <= kept) sum += taps[tap] * rows[token + tap];
        }
        p.output[u64(span.first_token + first + token) * p.width + column] = activate(CONSTANT(activation), sum);
    }
    UNROLL for (u32 i = 0; i < MAX_TAPS - 1; i++) {
        if (i < kept && first == 0) p.states.to(span)[i * p.width + column] = last[i];
    }
}
