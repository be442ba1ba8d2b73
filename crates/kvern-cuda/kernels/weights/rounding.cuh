// Rounding activations to f16 for the matvecs, a token's column tile at a time.
#pragma once
#include <weights/product.cuh>

// The first of a lane's eight columns in a tile.
DEVICE u32 own_column() { return 64 * in_quad() + 8 * quad(); }

// What a lane has of a rounded tile.
struct Rounded {
    uint4 pairs;     // of steps `2g` and `2g + 1`
    float slab_sum;  // of slab `g / 2`'s rounded values
    float scale;
    float squares;  // of the whole tile as it was

    // A warp rounds `values`, times the weights of any norm.
    DEVICE Rounded(float (&values)[8], const float (&weights)[8]) {
        const bool has_norm = CONSTANT(has_norm);
        float largest = 0.0f;
        squares = 0.0f, slab_sum = 0.0f;
        UNROLL for (u32 i = 0; i < 8; i++) {
            squares = fmaf(values[i], values[i], squares);
            if (has_norm) values[i] *= weights[i];
            largest = fmaxf(largest, fabsf(values[i]));
        }
        // A power of two, which is exact, brings the largest to between 2^10 and 2^11.
        const u32 exponent = max(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)) >> 23, 20u);
        const float factor = __uint_as_float((264 - exponent) << 23);
        if (has_norm) squares = warp_sum(squares);
        u32 own[4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            own[i] = small_f16_pair(values[2 * i] * factor, values[2 * i + 1] * factor);
            slab_sum += first_f16(own[i]) + second_f16(own[i]);
        }
        pairs = pack(own), slab_sum = warp_sum<4, 8>(slab_sum), scale = __uint_as_float((exponent - 10) << 23);
    }
};

// A column tile of up to 8 tokens in memory, as lanes load it. Several are `[column tiles][groups]`.
struct RoundedGroup {
    uint4 pairs[2 * SLABS][WARP];
    float slab_sums[WARP][SLABS];
    float scales[8], squares[8];

    // A warp stores one token's tile. `weight` is a factor on its products.
    DEVICE void put(u32 token, const Rounded& own, float weight = 1.0f) {
        const u32 reader = 4 * (token % 8) + in_quad();
        pairs[quad()][reader] = own.pairs;
        if (quad() % 2 == 0) slab_sums[reader][quad() / 2] = own.slab_sum;
        if (lane() == 0) scales[token % 8] = weight * own.scale, squares[token % 8] = own.squares;
    }
};
