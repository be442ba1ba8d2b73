// What the attention kernels share: queries on their way in, and results on their way out.
#pragma once
#include <cache/pages.cuh>

// The softmax's starting maximum. It is finite, so that a split that sees nothing weighs nothing.
constexpr float LOWEST_SCORE = -1e30f;
#define MASKED __uint_as_float(0xff800000)

// Attention over one split of the positions, still rotated as the values are. Scores are in bits.
struct Partials {
    float* sums;     // [listed tokens][heads][splits][the values' window]
    float2* totals;  // [listed tokens][heads][splits]: the highest score, and the sum of weights
};

// A warp puts a query where its KV head lies in a window of the keys.
DEVICE void load_query(const Cache& cache, const float* query, u32 kv_head, float* window) {
    const u32 offset = cache.pages(KEYS).window_offset(kv_head);
    UNROLL_8 for (u32 first = 0; first < cache.pages(KEYS).width(); first += WARP) {
        const u32 i = first + lane();
        window[i] = i - offset < cache.head_size() ? query[i - offset] : 0.0f;
    }
}

// A warp turns the sums over a window of the values into one head's output.
DEVICE void store_output(const Cache& cache, float* window, float total, u32 kv_head, float* output) {
    const Pages values = cache.pages(VALUES);
    values.codec.rotation.apply(window, values.width(), true);
    const u32 offset = values.window_offset(kv_head);
    const float inverse = __fdividef(1.0f, total);
    UNROLL_4 for (u32 i = lane(); i < cache.head_size(); i += WARP) output[i] = window[offset + i] * inverse;
}

// What a head's learned logit adds to the sum of weights that are relative to the score `highest`.
DEVICE float learned_weight(float logit, float highest) { return fast_exp2(fmaf(LOG2_E, logit, -highest)); }
