// How weights lie on the device, and the one routine that unpacks every type.
//
// A matrix is `[row tiles][column tiles]` tiles of 16 rows by 256 columns, padded with zeros. A
// lane owns columns `64c` to `64c + 63` of rows `g` and `g + 8`, in four *slabs* of 16 columns. A
// slab is four *steps*, each the A operand of one tensor-core product. A tile holds, in order:
//
//   the low plane   `[slab][16-byte piece][lane]`: 2, 4, 8, 16 or 32 bits of each code
//   the high plane  `[slab][lane]`: the 1 or 2 bits that are left, if any
//   scale words     `[lane][1, 2 or 4]`
//   scale nibbles   `[lane]` u16, for six-bit scales
//   row factors     `[g][1 or 2]` pairs for rows `g` and `g + 8`, where scales are integers
//
// A weight is `scale * (code - zero) + minimum`.
#pragma once
#include <common.cuh>

constexpr u32 TILE_ROWS = 16;
constexpr u32 TILE_COLUMNS = 256;
constexpr u32 SLABS = 4;
constexpr u32 STEPS = 4;

// How a lane's scale words hold the scales, and then any minimums, of its groups. Each group has
// one for row `g` and then one for row `g + 8`.
enum Scaling : u32 {
    UNSCALED,
    HALVES,    // f16
    BYTES,     // integers, which the row factors multiply
    SIX_BITS,  // the same; the second word's bytes are split over the first's top bits and the nibbles
    NIBBLES,   // the same, with a scale and its minimum in each byte
};

enum Codes : u32 { PLAIN, BFLOAT, NON_LINEAR };

struct WeightFormat {
    u32 low_bits, high_bits, codes, zero;
    u32 scaling, scale_words, scale_zero, has_minimum;
    u32 group;  // the weights that share a scale: 16 or 32
    u32 tile_bytes;

    DEVICE u32 high_offset() const { return 512 * low_bits; }
    DEVICE u32 words_offset() const { return 512 * (low_bits + high_bits); }
    DEVICE u32 nibbles_offset() const { return words_offset() + 4 * WARP * scale_words; }
    DEVICE u32 factors_offset() const { return nibbles_offset() + (scaling == SIX_BITS ? 2 * WARP : 0); }

    // Where word `index` of a lane's slab lies in the low plane.
    DEVICE u32 low_word_offset(u32 slab, u32 index) const {
        const u32 lane_bytes = min(4 * low_bits, 16u);
        return 128 * low_bits * slab + 512 * (index / 4) + lane_bytes * lane() + 4 * (index % 4);
    }

    DEVICE u32 high_word_offset(u32 slab) const { return high_offset() + 4 * high_bits * (WARP * slab + lane()); }
};

#define WEIGHT_FORMAT(name)                                                                                   \
    WeightFormat {                                                                                            \
        CONSTANT(name##_low_bits), CONSTANT(name##_high_bits), CONSTANT(name##_codes), CONSTANT(name##_zero), \
            CONSTANT(name##_scaling), CONSTANT(name##_scale_words), CONSTANT(name##_scale_zero),              \
            CONSTANT(name##_has_minimum), CONSTANT(name##_group), CONSTANT(name##_tile_bytes)                 \
    }

// Where a tile is read.
struct FromMemory {
    static DEVICE uint4 load_16(const u8* from) { return stream_16(from); }
    static DEVICE uint2 load_8(const u8* from) { return stream_8(from); }
    static DEVICE u32 load_4(const u8* from) { return stream_4(from); }
    static DEVICE u32 load_2(const u8* from) { return stream_2(from); }
};

struct FromShared {
    static DEVICE uint4 load_16(const u8* from) { return load<uint4>(from); }
    static DEVICE uint2 load_8(const u8* from) { return load<uint2>(from); }
    static DEVICE u32 load_4(const u8* from) { return load<u32>(from); }
    static DEVICE u32 load_2(const u8* from) { return load<u16>(from); }
};

// A lane's codes of one slab, as they are stored. Register `r` of a step has row `g + 8 (r % 2)`
// and the step's columns `2 (r / 2)` and the next.
//
// In a plane of at most four bits, those two lie in nibbles `r` and `r + 4` of a word, which one,
// two or four steps share. Wider codes simply follow each other.
struct Slab {
    u32 low[32];
    u32 high[2];

    template <class From = FromMemory> DEVICE void fetch(const WeightFormat& format, const u8* tile, u32 slab) {
        if (format.low_bits == 2) {
            const uint2 words = From::load_8(tile + format.low_word_offset(slab, 0));
            low[0] = words.x, low[1] = words.y;
        }
        UNROLL for (u32 index = 0; index < 32; index += 4) {
            if (index + 4 <= format.low_bits)
                unpack(From::load_16(tile + format.low_word_offset(slab, index)), low + index);
        }
        if (format.high_bits == 1) high[0] = From::load_4(tile + format.high_word_offset(slab));
        if (format.high_bits == 2) {
            const uint2 words = From::load_8(tile + format.high_word_offset(slab));
            high[0] = words.x, high[1] = words.y;
        }
    }

    // One step's codes, each in the low bits of an f16 whose other bits are `rest`'s. Narrow codes
    // of row `g + 8` stay in their nibble, and so read `lower_factor` times too high.
    DEVICE void codes(const WeightFormat& format, u32 step, u32 rest, u32 (&pairs)[4]) const {
        if (format.low_bits == 8) {
            UNROLL for (u32 r = 0; r < 4; r++) pairs[r] =
                permute_bytes(low[2 * step + r / 2], rest, r % 2 ? 0x5352 : 0x5150);
        } else if (format.codes == NON_LINEAR) {
            const u32 first = non_linear_bytes(low[step]), second = non_linear_bytes(low[step] >> 16);
            UNROLL for (u32 r = 0; r < 4; r++) {
                pairs[r] = mask_and_merge(permute_bytes(first, second, 0x0400 + 0x0101 * r), 0x00ff00ff, rest);
            }
        } else {
            const u32 lows = format.low_bits == 4 ? low[step] : low[step / 2] >> 2 * (step % 2);
            const u32 highs = format.high_bits == 2 ? high[step / 2] : high[0];
            const u32 high_start = format.high_bits == 2 ? 2 * (step % 2) : step;
            const u32 low_mask = ((1 << format.low_bits) - 1) * 0x00010001;
            const u32 high_mask = (((1 << format.high_bits) - 1) << format.low_bits) * 0x00010001;
            UNROLL for (u32 r = 0; r < 4; r++) {
                const u32 byte = 8 * (r / 2), nibble = 4 * (r % 2);
                pairs[r] = mask_and_merge(lows >> byte, low_mask << nibble, rest);
                if (format.high_bits == 0) continue;
                const u32 aligned = __funnelshift_r(highs, highs, high_start + byte - format.low_bits);
                pairs[r] = mask_and_merge(aligned, high_mask << nibble, pairs[r]);
            }
        }
    }

    static DEVICE float lower_factor(const WeightFormat& format) {
        return format.low_bits < 8 && format.codes == PLAIN ? 16.0f : 1.0f;
    }

    // One step's `code - zero` as f16 pairs, or the weights themselves where there is no scale.
    DEVICE void levels(const WeightFormat& format, u32 step, u32 (&pairs)[4]) const {
        if (format.scaling != UNSCALED) codes(format, step, F16_1024S, pairs);
        UNROLL for (u32 r = 0; r < 4; r++) {
            if (format.low_bits == 32) {
                pairs[r] = f16_pair(__uint_as_float(low[8 * step + 2 * r]), __uint_as_float(low[8 * step + 2 * r + 1]));
            } else if (format.low_bits == 16) {
                pairs[r] = format.codes == BFLOAT ? bf16_to_f16_pair(low[4 * step + r]) : low[4 * step + r];
            } else {
                const float factor = r % 2 == 1 && lower_factor(format) == 16.0f ? 0.0625f : 1.0f,
                            offset = -1024.0f * factor - format.zero;
                pairs[r] = pair_multiply_add(pairs[r], small_f16_pair(factor, factor), small_f16_pair(offset, offset));
            }
        }
    }

    // The IQ4 types' levels, plus 128, for the four low nibbles.
    static DEVICE u32 non_linear_bytes(u32 nibbles) {
        const u32 indices = nibbles & 0x7777;
        const u32 lower = permute_bytes(0x3f2d1801, 0x766a5d4f, indices);
        const u32 upper = permute_bytes(0xa6998d81, 0xf1d9c5b5, indices);
        return permute_bytes(lower, upper, mask_and_merge(nibbles >> 1, 0x4444, 0x3210));
    }
};

// A slab's scales and minimums, each a pair for rows `g` and `g + 8`.
struct SlabScales {
    u32 scales, minimums;
};

// A lane's scales of one tile, as they are stored.
struct TileScales {
    u32 words[4];
    u32 nibbles;
    u32 scale_factors, minimum_factors;

    template <class From = FromMemory> DEVICE void fetch(const WeightFormat& format, const u8* tile) {
        const u8* own = tile + format.words_offset() + 4 * format.scale_words * lane();
        if (format.scale_words == 1) words[0] = From::load_4(own);
        if (format.scale_words == 2) {
            const uint2 both = From::load_8(own);
            words[0] = both.x, words[1] = both.y;
        }
        if (format.scale_words == 4) unpack(From::load_16(own), words);
        if (format.scaling == SIX_BITS) nibbles = From::load_2(tile + format.nibbles_offset() + 2 * lane());
        if (format.scaling > HALVES && format.has_minimum) {
            const uint2 both = From::load_8(tile + format.factors_offset() + 8 * quad());
            scale_factors = both.x, minimum_factors = both.y;
        } else if (format.scaling > HALVES) {
            scale_factors = From::load_4(tile + format.factors_offset() + 4 * quad());
        }
    }

    // A slab's scales before the row factors. They are exact.
    DEVICE SlabScales stored(const WeightFormat& format, u32 slab) const {
        if (format.scaling == HALVES) return {words[slab / 2], words[2 + slab / 2]};
        u32 first = words[0], second = words[1];
        if (format.scaling == SIX_BITS) {
            second = mask_and_merge(first >> 2, 0x30303030, (nibbles | nibbles << 12) & 0x0f0f0f0f);
            first &= 0x3f3f3f3f;
        }
        const auto integers = [](u32 bytes, u32 which, float zero) {
            const u32 biased = permute_bytes(bytes, F16_1024S, which ? 0x5352 : 0x5150);
            return pair_multiply_add(biased, F16_ONES, small_f16_pair(-1024.0f - zero, -1024.0f - zero));
        };
        if (format.group == 32) return {integers(first, slab / 2, format.scale_zero), integers(second, slab / 2, 0)};
        const u32 bytes = slab < 2 ? first : second;
        if (format.scaling == NIBBLES) {
            return {integers(bytes & 0x0f0f0f0f, slab % 2, 0), integers(bytes >> 4 & 0x0f0f0f0f, slab % 2, 0)};
        }
        return {integers(bytes, slab % 2, format.scale_zero), 0};
    }

    DEVICE SlabScales of_slab(const WeightFormat& format, u32 slab) const {
        const SlabScales found = stored(format, slab);
        if (format.scaling <= HALVES) return found;
        return {pair_multiply(found.scales, scale_factors), pair_multiply(found.minimums, minimum_factors)};
    }
};

// One step's weights in f16: the A operand of a tensor-core product.
DEVICE uint4 step_weights(const WeightFormat& format, const Slab& slab, SlabScales scales, u32 step) {
    u32 pairs[4];
    slab.levels(format, step, pairs);
    if (format.scaling != UNSCALED) {
        UNROLL for (u32 r = 0; r < 4; r++) {
            const u32 scale = pair_repeat(scales.scales, r % 2);
            pairs[r] = format.has_minimum ? pair_multiply_add(pairs[r], scale, pair_repeat(scales.minimums, r % 2))
                                          : pair_multiply(pairs[r], scale);
        }
    }
    return pack(pairs);
}
