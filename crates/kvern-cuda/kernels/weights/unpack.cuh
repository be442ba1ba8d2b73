// From a tile's bytes (`tile.cuh`) to the operands of the tensor cores, for every weight type.
#pragma once
#include <weights/tile.cuh>

// A slab's scales and minimums, each a pair for rows `g` and `g + 8`.
struct SlabScales {
    u32 scales, minimums;
};

// What a lane has once for a whole tile, as it is stored: its scales, and its grid indices' upper bits.
struct TileScales {
    u32 words[4];
    u32 nibbles;
    u32 factors[2];  // f16 pairs for the scales and for the minimums, or an f32 for each of the rows
    u32 index_bits[2];

    template <class From = FromMemory> DEVICE void fetch(const WeightFormat& format, const u8* tile) {
        const auto fetch_two = [](const u8* from, u32* to) {
            const uint2 both = From::load_8(from);
            to[0] = both.x, to[1] = both.y;
        };
        const u8* indices = tile + format.own_index_offset();
        if (format.lane_index_bytes() == 2) index_bits[0] = From::load_2(indices);
        if (format.lane_index_bytes() == 4) index_bits[0] = From::load_4(indices);
        if (format.lane_index_bytes() == 8) fetch_two(indices, index_bits);

        const u8* own = tile + format.words_offset() + 4 * format.scale_words * lane();
        if (format.scale_words == 1) words[0] = From::load_4(own);
        if (format.scale_words == 2) fetch_two(own, words);
        if (format.scale_words == 4) unpack(From::load_16(own), words);
        if (format.has_nibbles()) nibbles = From::load_2(tile + format.nibbles_offset + 2 * lane());

        const u8* all_factors = tile + format.factors_offset;
        if (format.scaling == E4M3) fetch_two(all_factors, factors);
        else if (format.has_row_factors() && format.has_minimum) fetch_two(all_factors + 8 * quad(), factors);
        else if (format.has_row_factors()) factors[0] = From::load_4(all_factors + 4 * quad());
    }

    // A slab's scales before their factors, for all but `EXPONENTS`. They are exact.
    DEVICE SlabScales stored(const WeightFormat& format, u32 slab) const {
        if (format.scaling == HALVES) return {format.group == 64 ? words[0] : words[slab / 2], words[2 + slab / 2]};
        u32 first = words[0], second = words[1];
        if (format.scaling == SIX_BITS) {
            second = mask_and_merge(first >> 2, 0x30303030, spread_nibbles(nibbles));
            first &= 0x3f3f3f3f;
        } else if (format.scaling == ODD_NIBBLES) {
            second = first >> 4 & 0x0f0f0f0f;
            first = format.group == 32 ? spread_nibbles(nibbles) : first & 0x0f0f0f0f;
        }
        // Two of the bytes, each as `factor * byte + addend`.
        const auto integers = [](u32 bytes, u32 which, float factor, float addend) {
            const u32 biased = permute_bytes(bytes, F16_1024S, which ? 0x5352 : 0x5150);
            addend -= 1024.0f * factor;
            return pair_multiply_add(biased, small_f16_pair(factor, factor), small_f16_pair(addend, addend));
        };
        const u32 bytes = format.group == 32 || slab < 2 ? first : second;
        const u32 which = format.group == 32 ? slab / 2 : slab % 2;
        if (format.scaling == E4M3) return {permute_bytes(bytes, 0, which ? 0x5352 : 0x5150) << 7, 0};
        if (format.scaling == ODD_NIBBLES) {
            const float unit = __uint_as_float((127 - format.scale_shift) << 23);
            return {integers(bytes, which, 2.0f * unit, unit), 0};
        }
        if (format.scaling == NIBBLES) {
            return {integers(bytes & 0x0f0f0f0f, which, 1.0f, 0.0f),
                    integers(bytes >> 4 & 0x0f0f0f0f, which, 1.0f, 0.0f)};
        }
        // Only groups of 32 have both a scale and a minimum of their own bytes.
        return {integers(bytes, which, 1.0f, -1.0f * format.scale_zero), integers(second, which, 1.0f, 0.0f)};
    }

    // The scale of a slab of row `g + 8 half` is exactly this times `scale_factor`.
    DEVICE float scale(const WeightFormat& format, u32 slab, u32 half) const {
        if (format.scaling == EXPONENTS)
            return __uint_as_float(permute_bytes(words[0], 0, 0x4440 + slab / 2 * 2 + half) << 23);
        return from_f16(stored(format, slab).scales >> 16 * half);
    }

    DEVICE float scale_factor(const WeightFormat& format, u32 half) const {
        // An E4M3 number in the place of an f16's lower exponent bits reads 256 times too low.
        if (format.scaling == E4M3) return 256.0f * __uint_as_float(factors[half]);
        return format.has_row_factors() ? from_f16(factors[0] >> 16 * half) : 1.0f;
    }

    DEVICE float minimum(const WeightFormat& format, u32 slab, u32 half) const {
        return from_f16(stored(format, slab).minimums >> 16 * half);
    }

    DEVICE float minimum_factor(const WeightFormat& format, u32 half) const {
        return format.has_row_factors() ? from_f16(factors[1] >> 16 * half) : 1.0f;
    }

    // With their factors, rounded to f16.
    DEVICE SlabScales of_slab(const WeightFormat& format, u32 slab) const {
        if (format.has_float_scales()) {
            const auto whole = [&](u32 half) { return scale(format, slab, half) * scale_factor(format, half); };
            return {f16_pair(whole(0), whole(1)), 0};
        }
        const SlabScales found = stored(format, slab);
        if (!format.has_row_factors()) return found;
        return {pair_multiply(found.scales, factors[0]), pair_multiply(found.minimums, factors[1])};
    }

    // In each byte, the upper bits of the grid index in that byte of the lane's `word`-th low word.
    DEVICE u32 upper_index_bits(const WeightFormat& format, u32 word) const {
        const u32 start = word * format.index_bits;
        const u32 bytes = format.lane_index_bytes() == 2 ? spread_nibbles(index_bits[0])
                          : start < 8                    ? index_bits[0]
                                                         : index_bits[1];
        return bytes >> start % 8 & ((1 << format.index_bits) - 1) * 0x01010101;
    }
};

// A lane's codes of one slab, as they are stored. Register `r` of a step has row `g + 8 (r % 2)`
// and the step's columns `2 (r / 2)` and the next.
//
// In a plane of at most four bits, those two lie in nibbles `r` and `r + 4` of a word, which one,
// two or four steps share. Wider codes simply follow each other. Grid indices go by columns, with
// the two rows innermost, and their signs are bits `15 - 4 step - r` and 16 above that.
struct Slab {
    u32 low[32];
    u32 high[2];

    template <class From = FromMemory> DEVICE void fetch(const WeightFormat& format, const u8* tile, u32 slab) {
        if (format.low_bits == 1) low[0] = From::load_4(tile + format.low_word_offset(slab, 0));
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

    // Replaces any grid indices by their entries: a byte for each weight, in words `[step][row]`.
    // This comes between `fetch` and any use.
    DEVICE void look_up(const WeightFormat& format, const TileScales& tile, u32 slab) {
        if (!format.is_looked_up()) return;
        const u32 indices[2] = {low[0], low[1]};
        // The third and fourth bytes are the sign of an upper byte, which is 0.
        const auto index = [](u32 lower, u32 upper, u32 byte) {
            return permute_bytes(lower, upper, 0xcc40 + 0x11 * byte);
        };
        if (format.codes == SIGNS) {
            UNROLL for (u32 word = 0; word < 8; word++) low[word] = 0x01010101;
        } else if (format.entry_bytes() == 4) {
            UNROLL for (u32 word = 0; word < 8; word++) {
                const u32 upper = tile.upper_index_bits(format, 2 * slab + word / 4);
                low[word] = load<u32>(format.grid_entry(index(indices[word / 4], upper, word % 4)));
            }
        } else {
            const u32 upper = tile.upper_index_bits(format, slab);
            UNROLL for (u32 byte = 0; byte < 4; byte++) {
                const uint2 entry = load<uint2>(format.grid_entry(index(indices[0], upper & 0x07070707, byte)));
                // The fourth upper bit says whether the offset is added or taken away.
                const u32 offset = format.codes == OFFSET_GRID && (upper >> 8 * byte & 8) == 0 ? 0x02020202 : 0;
                low[byte / 2 * 4 + byte % 2] = entry.x + offset;
                low[byte / 2 * 4 + byte % 2 + 2] = entry.y + offset;
            }
        }
    }

    // One step's integer codes without any signs, each in the low bits of an f16 whose other bits are
    // `rest`'s. Narrow plain codes of row `g + 8` stay in their nibble, and so read 16 times too high.
    DEVICE void integers(const WeightFormat& format, u32 step, u32 rest, u32 (&pairs)[4]) const {
        if (format.is_looked_up()) {
            UNROLL for (u32 r = 0; r < 4; r++) pairs[r] =
                permute_bytes(low[2 * step + r % 2], rest, r / 2 ? 0x5352 : 0x5150);
        } else if (format.low_bits == 8) {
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

    static DEVICE bool stays_in_nibble(const WeightFormat& format, u32 half) {
        return half == 1 && format.low_bits < 8 && format.codes == PLAIN;
    }

    DEVICE void add_signs(const WeightFormat& format, u32 step, u32 (&pairs)[4]) const {
        if (!format.has_signs()) return;
        UNROLL for (u32 r = 0; r < 4; r++) pairs[r] = mask_and_merge(high[0] << (4 * step + r), F16_SIGNS, pairs[r]);
    }

    // One step's codes as f16 numbers, in the fewest instructions: each is its code times `unit`.
    DEVICE void tiny_codes(const WeightFormat& format, u32 step, u32 (&pairs)[4]) const {
        if (format.codes != FP4) {
            integers(format, step, 0, pairs);
            add_signs(format, step, pairs);
            return;
        }
        constexpr u32 MAGNITUDES = 0x0e000e00;
        UNROLL for (u32 r = 0; r < 4; r++) {
            const u32 moved = low[step] << fp4_magnitude_shift(r);
            if (fp4_sign_shift(r) == fp4_magnitude_shift(r)) pairs[r] = moved & (MAGNITUDES | F16_SIGNS);
            else pairs[r] = mask_and_merge(low[step] << fp4_sign_shift(r), F16_SIGNS, moved & MAGNITUDES);
        }
    }

    // For row `g + 8 half`. Integers are subnormal numbers, and FP4's exponents are f16's lowest.
    static DEVICE float unit(const WeightFormat& format, u32 half) {
        return format.codes == FP4 ? 0x1p-14f : stays_in_nibble(format, half) ? 0x1p-20f : 0x1p-24f;
    }

    static DEVICE float inverse_unit(const WeightFormat& format, u32 half) {
        return format.codes == FP4 ? 0x1p14f : stays_in_nibble(format, half) ? 0x1p20f : 0x1p24f;
    }

    // One step's `code - zero` as f16 pairs, or the weights themselves where there is no scale.
    DEVICE void levels(const WeightFormat& format, u32 step, u32 (&pairs)[4]) const {
        if (format.codes == FP4) tiny_codes(format, step, pairs);
        else if (format.scaling != UNSCALED) integers(format, step, F16_1024S, pairs);
        UNROLL for (u32 r = 0; r < 4; r++) {
            if (format.low_bits == 32) {
                pairs[r] = f16_pair(__uint_as_float(low[8 * step + 2 * r]), __uint_as_float(low[8 * step + 2 * r + 1]));
            } else if (format.low_bits == 16) {
                pairs[r] = format.codes == BFLOAT ? bf16_to_f16_pair(low[4 * step + r]) : low[4 * step + r];
            } else if (format.codes == FP4) {
                pairs[r] = pair_multiply(pairs[r], small_f16_pair(0x1p14f, 0x1p14f));
            } else {
                const float factor = stays_in_nibble(format, r % 2) ? 0.0625f : 1.0f,
                            offset = -1024.0f * factor - format.zero;
                pairs[r] = pair_multiply_add(pairs[r], small_f16_pair(factor, factor), small_f16_pair(offset, offset));
            }
        }
        add_signs(format, step, pairs);
    }

    // The IQ4 types' levels, plus 128, for the four low nibbles.
    static DEVICE u32 non_linear_bytes(u32 nibbles) {
        const u32 indices = nibbles & 0x7777;
        const u32 lower = permute_bytes(IQ4_BYTES_0, IQ4_BYTES_1, indices);
        const u32 upper = permute_bytes(IQ4_BYTES_2, IQ4_BYTES_3, indices);
        return permute_bytes(lower, upper, mask_and_merge(nibbles >> 1, 0x4444, 0x3210));
    }
};

// What `step_integers` leaves out, besides the row's factor.
constexpr float INTEGER_UNIT = 0x1p-16f;

// For a format with row factors, one step's `(code - zero) * scale * INTEGER_UNIT` as an A operand.
// That is half the arithmetic of `step_weights`. `scales` are the slab's as they are stored.
DEVICE uint4 step_integers(const WeightFormat& format, const Slab& slab, u32 scales, u32 step) {
    const auto raising = [&](u32 half) { return INTEGER_UNIT * Slab::inverse_unit(format, half); };
    const u32 factors = pair_multiply(scales, small_f16_pair(raising(0), raising(1)));
    const float zero = -INTEGER_UNIT * format.zero;
    const u32 offsets = pair_multiply(scales, small_f16_pair(zero, zero));
    u32 pairs[4];
    slab.integers(format, step, 0, pairs);
    UNROLL for (u32 r = 0; r < 4; r++) {
        const u32 factor = pair_repeat(factors, r % 2);
        pairs[r] = format.zero ? pair_multiply_add(pairs[r], factor, pair_repeat(offsets, r % 2))
                               : pair_multiply(pairs[r], factor);
    }
    slab.add_signs(format, step, pairs);
    return pack(pairs);
}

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
