// An expert's tile times one token at a time, in fewer instructions than `multiply_tile` takes.
//
// Codes go to the tensor cores as they are, as subnormal numbers, and scales are applied to the sums. The sums
// of a quad's lanes must then stay apart, so columns `2c` and `2c + 1` of B hold the two halves of lane `c`'s
// activations, and zeros elsewhere. Every rounding is spelled out, so that all kernels give the same bits.
#pragma once
#include <weights/matvec_tile.cuh>
#include <weights/rounding.cuh>

// A lane's part of one token's activations for a column tile.
struct CodesOperand {
    uint4 pairs[SLABS];
    float4 slab_sums;
    float scale;

    static DEVICE bool has_pairs() { return quad() / 2 == in_quad(); }
    static DEVICE u32 first_pair() { return SLABS * (quad() % 2); }

    // From shared memory, where lanes with no pairs read `zeros`.
    static DEVICE CodesOperand of(const ActivationTile& token, const uint4* zeros) {
        const uint4* own = has_pairs() ? &token.pairs[first_pair()][in_quad()] : zeros;
        return {{own[0], own[4], own[8], own[12]}, load<float4>(token.slab_sums[in_quad()]), token.scale};
    }

    // From global memory, into one that has been zeroed.
    DEVICE void fetch(const RoundedGroup& group, u32 token) {
        const u32 reader = 4 * (token % 8) + in_quad();
        UNROLL for (u32 i = 0; i < SLABS; i++) {
            if (has_pairs()) pairs[i] = group.pairs[first_pair() + i][reader];
        }
        slab_sums = load<float4>(group.slab_sums[reader]), scale = group.scales[token % 8];
    }
};

// A tile in a warp's registers, unpacked.
struct TileCodes {
    const WeightFormat& format;
    TileScales scales;
    uint4 steps[SLABS][STEPS];

    // A product is that of this row, in the first two lanes of each quad.
    static DEVICE u32 own_row() { return 8 * in_quad() + quad(); }
    static DEVICE bool has_row() { return in_quad() < 2; }

    DEVICE TileCodes(const WeightFormat& format, const u8* tile) : format(format) {
        scales.fetch<FromShared>(format, tile);
        UNROLL for (u32 index = 0; index < SLABS; index++) {
            Slab slab;
            slab.fetch<FromShared>(format, tile, index);
            slab.look_up(format, scales, index);
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                u32 pairs[4];
                if (format.scaling == UNSCALED) slab.levels(format, step, pairs);
                else slab.tiny_codes(format, step, pairs);
                steps[index][step] = pack(pairs);
            }
        }
    }

    DEVICE float multiply(const CodesOperand& token) const {
        float sums[SLABS][4] = {}, activation_sums[SLABS];
        unpack(token.slab_sums, activation_sums);
        UNROLL for (u32 index = 0; index < SLABS; index++) {
            if (is_paired() && index % 2 == 1) {
                UNROLL for (u32 i = 0; i < 4; i++) sums[index][i] = sums[index - 1][i];
                activation_sums[index] += activation_sums[index - 1];
            }
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                const uint4 both = token.pairs[index % 2 * 2 + step / 2];
                mma_f16(sums[index], steps[index][step], step % 2 ? both.z : both.x, step % 2 ? both.w : both.y);
            }
        }
        const float upper = __fmul_rn(scaled(0, sums, activation_sums), token.scale);
        const float lower = __fmul_rn(scaled(1, sums, activation_sums), token.scale);
        // Even lanes gather row g, and odd ones row g + 8.
        const bool is_odd = lane() % 2;
        return warp_sum<2, 4>((is_odd ? lower : upper) + from_lane_xor(is_odd ? upper : lower, 1));
    }

    // Slabs that share a scale share their sums.
    DEVICE bool is_paired() const { return format.group >= 32 || format.scaling == UNSCALED; }

    // This lane's share of row `g + 8 half`.
    DEVICE float scaled(u32 half, const float (&sums)[SLABS][4], const float (&activation_sums)[SLABS]) const {
        if (format.scaling == UNSCALED) return sums[1][2 * half] + sums[3][2 * half + 1];
        const float offset = -Slab::unit(format, half) * format.zero;
        float total = 0.0f, minimums = 0.0f;
        UNROLL for (u32 index = 0; index < SLABS; index++) {
            if (is_paired() && index % 2 == 0) continue;
            const float sum = sums[index][2 * half + index / 2];
            total = fmaf(scales.scale(format, index, half),
                         format.zero ? fmaf(offset, activation_sums[index], sum) : sum, total);
            minimums = fmaf(scales.minimum(format, index, half), activation_sums[index], minimums);
        }
        total = __fmul_rn(total, Slab::inverse_unit(format, half) * scales.scale_factor(format, half));
        return format.has_minimum ? fmaf(minimums, scales.minimum_factor(format, half), total) : total;
    }
};
