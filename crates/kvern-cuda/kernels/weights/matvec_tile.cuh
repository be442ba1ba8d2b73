// The matvec's product of one tile, in shared memory, with the activations of its columns.
#pragma once
#include <weights/unpack.cuh>

// One token's activations for a column tile, rounded to f16 under a scale of their own.
struct ActivationTile {
    uint4 pairs[2 * SLABS][4];  // [two steps][c]
    float slab_sums[4][SLABS];  // [c]: of the rounded values
    float scale;
    float squares;  // of the input as it was
    float padding[2];
};

// For any number of tokens: weights are expanded and scaled in f16, and each token is a column of B.
// `sums` gets tokens `2c` and `2c + 1` of rows `g` and `g + 8`, before the activations' scales.
DEVICE void multiply_tile(const WeightFormat& format, const u8* tile, const ActivationTile& own_token,
                          float (&sums)[4]) {
    TileScales scales;
    scales.fetch<FromShared>(format, tile);
    float odd[4] = {};
    UNROLL for (u32 index = 0; index < SLABS; index++) {
        Slab slab;
        slab.fetch<FromShared>(format, tile, index);
        slab.look_up(format, scales, index);
        const SlabScales slab_scales = scales.of_slab(format, index);
        UNROLL for (u32 step = 0; step < STEPS; step += 2) {
            const uint4 b = own_token.pairs[2 * index + step / 2][in_quad()];
            mma_f16(sums, step_weights(format, slab, slab_scales, step), b.x, b.y);
            mma_f16(odd, step_weights(format, slab, slab_scales, step + 1), b.z, b.w);
        }
    }
    UNROLL for (u32 i = 0; i < 4; i++) sums[i] += odd[i];
}

// For one token, in half the instructions: codes go to the tensor cores as they are, as subnormal
// numbers, and scales are applied to the sums. The sums of a quad's lanes must then stay apart, so
// columns `2c` and `2c + 1` of B hold the two halves of lane `c`'s activations, and zeros elsewhere.
// Returns this lane's share of rows `g` and `g + 8`.
DEVICE float2 multiply_codes(const WeightFormat& format, const u8* tile, const ActivationTile& token,
                             const uint4* zeros) {
    const uint4* own = quad() / 2 == in_quad() ? &token.pairs[SLABS * (quad() % 2)][in_quad()] : zeros;
    uint4 b[4];
    UNROLL for (u32 i = 0; i < 4; i++) b[i] = own[4 * i];
    float sums[SLABS][4] = {}, activation_sums[SLABS];
    unpack(load<float4>(token.slab_sums[in_quad()]), activation_sums);
    TileScales scales;
    scales.fetch<FromShared>(format, tile);

    // Slabs that share a scale share their sums.
    const bool is_paired = format.group >= 32;
    UNROLL for (u32 index = 0; index < SLABS; index++) {
        Slab slab;
        slab.fetch<FromShared>(format, tile, index);
        slab.look_up(format, scales, index);
        if (is_paired && index % 2 == 1) {
            UNROLL for (u32 i = 0; i < 4; i++) sums[index][i] = sums[index - 1][i];
            activation_sums[index] += activation_sums[index - 1];
        }
        UNROLL for (u32 step = 0; step < STEPS; step++) {
            u32 pairs[4];
            slab.tiny_codes(format, step, pairs);
            const uint4 both = b[index % 2 * 2 + step / 2];
            mma_f16(sums[index], pack(pairs), step % 2 ? both.z : both.x, step % 2 ? both.w : both.y);
        }
    }

    float rows[2];
    UNROLL for (u32 half = 0; half < 2; half++) {
        const float unit = Slab::unit(format, half);
        float scaled = 0.0f, minimums = 0.0f;
        UNROLL for (u32 index = 0; index < SLABS; index++) {
            if (is_paired && index % 2 == 0) continue;
            const float sum = sums[index][2 * half + index / 2];
            scaled += scales.scale(format, index, half) *
                      (format.zero ? sum - format.zero * unit * activation_sums[index] : sum);
            minimums += scales.minimum(format, index, half) * activation_sums[index];
        }
        scaled *= Slab::inverse_unit(format, half) * scales.scale_factor(format, half);
        minimums *= scales.minimum_factor(format, half);
        rows[half] = (format.has_minimum ? scaled + minimums : scaled) * token.scale;
    }
    return {rows[0], rows[1]};
}
