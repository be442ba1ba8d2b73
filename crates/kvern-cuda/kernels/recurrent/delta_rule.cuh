// The gated delta rule's arithmetic for one token of one head, apart from the sums over the state.
#pragma once
#include <activation.cuh>

struct Factors {
    float decay, beta;
    float query_scale, key_scale;  // what normalises them; the first with the output's scale
    float overlap;                 // of the query and the key as they are given
    float padding[3];

    // What a column of the state gains for each unit of the key as it is given. `read` is that key's
    // product with the column as it was.
    DEVICE float change(float value, float read) const { return key_scale * beta * (value - decay * key_scale * read); }

    // A column's output, where `read` is the query's product with the column as it was.
    DEVICE float output(float read, float change) const { return query_scale * (decay * read + overlap * change); }
};

DEVICE float decay_of(float rate, float alpha) {
    const float softplus = fmaxf(alpha, 0.0f) + log1pf(expf(-fabsf(alpha)));
    return expf(rate * softplus);
}

DEVICE Factors make_factors(float decay, float beta, float query_squares, float key_squares, float overlap,
                            float epsilon, u32 size) {
    return {decay, beta, rsqrtf((query_squares + epsilon) * size), rsqrtf(key_squares + epsilon), overlap};
}
