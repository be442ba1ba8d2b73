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

// A lane's part of the B operands for a column tile: that of the token in column `g`.
struct Operand {
    uint4 pairs[2 * SLABS];
    float4 slab_sums;

    static DEVICE Operand of(const ActivationTile& token) {
        Operand own;
        UNROLL for (u32 i = 0; i < 2 * SLABS; i++) own.pairs[i] = token.pairs[i][in_quad()];
        own.slab_sums = load<float4>(token.slab_sums[in_quad()]);
        return own;
    }
};

// For `COUNT` groups of 8 tokens, each a column of B. Weights are unpacked once for them all, and no column's
// sums depend on another's. `sums` gets tokens `2c` and `2c + 1` of rows `g` and `g + 8`, before the
// activations' scales.
template <u32 COUNT>
DEVICE void multiply_tile(const WeightFormat& format, const u8* tile, const Operand (&operands)[COUNT],
                          float (&sums)[COUNT][4]) {
    TileScales scales;
    scales.fetch<FromShared>(format, tile);
    const bool has_factors = format.has_row_factors();
    float even[COUNT][4] = {}, odd[COUNT][4] = {};
    u32 minimums[SLABS];
    UNROLL for (u32 index = 0; index < SLABS; index++) {
        Slab slab;
        slab.fetch<FromShared>(format, tile, index);
        slab.look_up(format, scales, index);
        const SlabScales own = has_factors ? scales.stored(format, index) : scales.of_slab(format, index);
        minimums[index] = own.minimums;
        UNROLL for (u32 step = 0; step < STEPS; step++) {
            const uint4 a =
                has_factors ? step_integers(format, slab, own.scales, step) : step_weights(format, slab, own, step);
            UNROLL for (u32 group = 0; group < COUNT; group++) {
                const uint4 b = operands[group].pairs[2 * index + step / 2];
                if (step % 2) mma_f16(odd[group], a, b.z, b.w);
                else mma_f16(even[group], a, b.x, b.y);
            }
        }
    }
    // Minimums multiply the sums of their slabs' activations, in one more product.
    const uint4 by_row = {
        permute_bytes(minimums[0], minimums[1], 0x5410), permute_bytes(minimums[0], minimums[1], 0x7632),
        permute_bytes(minimums[2], minimums[3], 0x5410), permute_bytes(minimums[2], minimums[3], 0x7632)};
    UNROLL for (u32 group = 0; group < COUNT; group++) {
        float (&own)[4] = sums[group];
        UNROLL for (u32 i = 0; i < 4; i++) own[i] = even[group][i] + odd[group][i];
        if (!has_factors) continue;
        UNROLL for (u32 i = 0; i < 4; i++) own[i] =
            __fmul_rn(own[i], scales.scale_factor(format, i / 2) * (1 / INTEGER_UNIT));
        if (!format.has_minimum) continue;
        const float4 b = operands[group].slab_sums;
        float lowest[4] = {};
        mma_f16(lowest, by_row, small_f16_pair(b.x, b.y), small_f16_pair(b.z, b.w));
        UNROLL for (u32 i = 0; i < 4; i++) own[i] = fmaf(lowest[i], scales.minimum_factor(format, i / 2), own[i]);
    }
}
