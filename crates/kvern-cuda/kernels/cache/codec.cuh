// A cache type as data, and the scalar parts of its encoder. `kvern-formats` has the definitions.
#pragma once
#include <cache/rotation.cuh>

enum Side : u32 { KEYS, VALUES };

// A type and a cache's shape are constants of a kernel, named for their side.
#define OF_SIDE(side, name) ((side) == KEYS ? CONSTANT(key_##name) : CONSTANT(value_##name))

struct Coding {
    u32 family, bits, is_bfloat;
};

// From six bits on there is no table: a code is the top bits of its level.
DEVICE bool has_table(u32 bits) { return bits < 6; }
DEVICE float grid_level(u32 bits, u32 code) { return float(i8(bits == 6 ? code << 2 | 2 : code)); }

// What every encoder does to its input first.
DEVICE float finite(float value) { return value == value ? clamp(value, MAX_MAGNITUDE) : 0.0f; }

DEVICE float load_dense(Coding coding, const u8* values, u64 index) {
    if (coding.bits == 32) return load<float>(values + 4 * index);
    const u16 bits = load<u16>(values + 2 * index);
    return coding.is_bfloat ? from_bf16(bits) : from_f16(bits);
}

DEVICE void store_dense(Coding coding, u8* values, u64 index, float value) {
    value = finite(value);
    if (coding.bits == 32) store(values + 4 * index, value);
    else store(values + 2 * index, coding.is_bfloat ? u16(bf16_pair(value, 0.0f)) : to_f16(value));
}

struct BlockScale {
    u16 d;
    bool residual;
};

struct CodecTables {
    const float* dense_rotation;
    u32 negated[16];
    float levels[16];
    float cuts[16];  // for a sealed type, between the magnitudes
    u32 qjl_negated[4];
};

struct Codec {
    Rotation rotation;
    Coding coding;
    u32 block_bits, block_values, rule;
    // The factor beside a block's scale; for a sealed type, the standard deviations of level 1.
    float gain;
    float peak;  // a power of two that no level exceeds
    u32 cut_count;
    const float *levels, *cuts;
    const u32* qjl_negated;

    DEVICE Codec(const CodecTables& tables, u32 side)
        : rotation{OF_SIDE(side, rotation_block),
                   OF_SIDE(side, has_dense_rotation) != 0,
                   tables.dense_rotation,
                   OF_SIDE(side, staged_offset),
                   tables.negated,
                   __uint_as_float(OF_SIDE(side, normaliser))},
          coding{OF_SIDE(side, family), OF_SIDE(side, bits), OF_SIDE(side, is_bfloat)},
          block_bits(OF_SIDE(side, block_bits)),
          block_values(1 << block_bits),
          rule(OF_SIDE(side, rule)),
          gain(__uint_as_float(OF_SIDE(side, gain))),
          peak(__uint_as_float(OF_SIDE(side, peak))),
          cut_count(OF_SIDE(side, cut_count)),
          levels(tables.levels),
          cuts(tables.cuts),
          qjl_negated(tables.qjl_negated) {}

    DEVICE u32 block_of(u32 column) const { return column >> block_bits; }
    DEVICE float level(u32 code) const { return has_table(coding.bits) ? levels[code] : grid_level(coding.bits, code); }
    DEVICE float qjl_sign(u32 index) const { return qjl_negated[index / 32] >> index % 32 & 1 ? -1.0f : 1.0f; }

    // A warp replaces one rotated block, in shared memory, by its codes. Lane `l` reads and writes
    // only values `l`, `l + 32` and so on.
    DEVICE BlockScale quantize(float* block) const {
        constexpr float SMALLEST_LENGTH = 1e-10f;
        float d;
        if (rule <= SIGNED_MAX) {
            const float value = block[lane()], largest = warp_max(fabsf(value));
            const float first =
                __shfl_sync(ALL_LANES, value, __ffs(__ballot_sync(ALL_LANES, fabsf(value) == largest)) - 1);
            d = rule == ABS_MAX ? largest / 127.0f : (largest == 0.0f ? 0.0f : first) / -8.0f;
        } else {
            float energy = 0.0f;
            UNROLL_8 for (u32 first = 0; first < block_values; first += WARP) energy +=
                block[first + lane()] * block[first + lane()];
            energy = warp_sum(energy);
            d = sqrtf(rule == RMS ? energy / block_values : energy);
            if (rule == LENGTH) d = fmaxf(d, SMALLEST_LENGTH);
        }
        d = clamp(d, F16_MAX);
        const bool is_zero = rule == POLAR ? d <= SMALLEST_LENGTH : fabsf(d) < 1.17549435e-38f;
        const float inverse = is_zero ? 0.0f : 1.0f / (d * gain);
        float residual = 0.0f;
        UNROLL_8 for (u32 first = 0; first < block_values; first += WARP) {
            const u32 i = first + lane();
            const float y = __fmul_rn(block[i], inverse);
            u32 code = 0;
            if (rule == ABS_MAX) code = u8(int(clamp(roundf(y), 127.0f)));
            else if (rule == SIGNED_MAX) code = u32(fminf(fmaxf(y + 8.5f, 0.0f), 15.0f));
            else if (rule != RMS || !is_zero) {
                UNROLL for (u32 cut = 0; cut < 15; cut++) {
                    code += cut < cut_count && (rule == LENGTH ? cuts[cut] <= y : cuts[cut] < y);
                }
            }
            if (rule == POLAR) residual += (y - levels[code]) * qjl_sign(i);
            block[i] = __uint_as_float(code);
        }
        return {to_f16(d), rule == POLAR && warp_sum(residual) >= 0.0f};
    }
};
