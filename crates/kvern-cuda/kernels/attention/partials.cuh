// What the attention kernels share: queries on their way in, and results on their way out.
#pragma once
#include <cache/pages.cuh>

// The softmax's starting maximum. It is finite, so that a split that sees nothing weighs nothing.
constexpr float LOWEST_SCORE = -1e30f;
#define MASKED __uint_as_float(0xff800000)

// Attention over one split of the positions, still rotated as the values are. Scores are in bits.
struct Partials {
    float* sums;  // [listed tokens][heads][splits][the values' window]
    // [listed tokens][heads][splits]: a score at or near the highest, and the sum of weights relative to it
    float2* totals;
};

// A query in a warp's registers. Its loads all start before any of them is waited for.
struct QueryRow {
    float values[MAX_HEAD_SIZE / WARP];

    DEVICE void fetch(const float* query) {
        UNROLL for (u32 first = 0; first < MAX_HEAD_SIZE; first += WARP) {
            if (first < Cache::head_size()) values[first / WARP] = query[min(first + lane(), Cache::head_size() - 1)];
        }
    }

    // Puts it where its KV head lies in a window of the keys, among zeros.
    DEVICE void place(const Cache& cache, u32 kv_head, float* window) const {
        const u32 size = cache.head_size(), width = cache.pages(KEYS).width();
        const u32 offset = width == size ? 0 : cache.pages(KEYS).window_offset(kv_head);
        ROLLED for (u32 i = lane(); width != size && i < width; i += WARP) {
            if (i - offset >= size) window[i] = 0.0f;
        }
        UNROLL for (u32 first = 0; first < MAX_HEAD_SIZE; first += WARP) {
            if (is_among(first, size)) window[offset + first + lane()] = values[first / WARP];
        }
    }
};

DEVICE void load_query(const Cache& cache, const float* query, u32 kv_head, float* window) {
    QueryRow row;
    row.fetch(query);
    row.place(cache, kv_head, window);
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
