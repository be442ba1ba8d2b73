// Reads one weight from a block in GGUF's layout, which `kvern-formats` describes.
#pragma once
#include <common.cuh>

// A weight in the terms of `tile.cuh`. Codes and integer scales are biased to be unsigned.
struct StoredWeight {
    u32 code;                          // or the index of the grid's entry that holds it
    u32 scale, minimum;                // f16 or integers
    u32 scale_factor, minimum_factor;  // f16
    u32 sign;                          // 1 for a negative weight, where signs are stored apart
};

// Weight `i` of a block, which need not be aligned.
DEVICE StoredWeight read_weight(u32 type, const u8* block, u32 i) {
    const auto half = [&](u32 offset) { return u32(block[offset] | block[offset + 1] << 8); };
    const auto field = [&](u32 offset, u32 shift, u32 width) {
        return u32(block[offset] >> shift) & ((1 << width) - 1);
    };
    // Blocks of 32 keep weights `i` and `i + 16` in a byte, and the larger ones `i` and `i + 32`.
    const auto nibble = [&](u32 offset) { return field(offset + i % 16, i / 16 % 2 * 4, 4); };
    const auto fifth_bit = [&](u32 offset) { return field(offset + i / 8, i % 8, 1) << 4; };
    const auto two_bits = [&](u32 offset) { return field(offset + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2); };
    const auto k_nibble = [&](u32 offset) { return field(offset + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4); };
    const u32 run = i / 32, group = i / 16;
    constexpr u32 NEGATE = 0x8000;
    const auto with_k_scales = [&](u32 code) {
        const u32 scale = run < 4 ? field(4 + run, 0, 6) : field(8 + run, 0, 4) | field(run, 6, 2) << 4;
        const u32 minimum = run < 4 ? field(8 + run, 0, 6) : field(8 + run, 4, 4) | field(4 + run, 6, 2) << 4;
        return StoredWeight{code, scale, minimum, half(0), half(2) ^ NEGATE};
    };
    // The types with a grid pack their fields from the lowest bit of an array's first byte.
    const auto packed = [&](u32 offset, u32 index, u32 width) {
        return field(offset + index * width / 8, index * width % 8, width);
    };
    const auto with_grid = [&](u32 index, u32 scale, u32 sign) {
        return StoredWeight{index, scale, 0, half(0), 0, sign};
    };
    // Eight weights store seven signs, and have an even number of negative ones.
    const auto even_sign = [&](u32 bits) { return (i % 8 < 7 ? bits >> i % 8 : __popc(bits & 127)) & 1; };
    // A run of an XXS type has a word with four such sets and a scale.
    const auto with_word = [&](u32 index, u32 offset) {
        const u32 word = half(offset) | half(offset + 2) << 16;
        return with_grid(index, word >> 28, even_sign(word >> i / 8 % 4 * 7));
    };
    switch (type) {
        case F32:
            return {half(0) | half(2) << 16};
        case Q8_0:
            return {block[2 + i] ^ 128u, half(0)};
        case Q4_0:
        case IQ4_NL:
            return {nibble(2), half(0)};
        case Q4_1:
            return {nibble(4), half(0), half(2)};
        case Q5_0:
            return {nibble(6) | fifth_bit(2), half(0)};
        case Q5_1:
            return {nibble(8) | fifth_bit(4), half(0), half(2)};
        case Q2_K:
            return {two_bits(16), field(group, 0, 4), field(group, 4, 4), half(80), half(82) ^ NEGATE};
        case Q3_K: {
            const u32 scale = field(96 + group % 8, group / 8 * 4, 4) | field(104 + group % 4, group / 4 * 2, 2) << 4;
            return {two_bits(32) | field(i % 32, run, 1) << 2, scale, 0, half(108)};
        }
        case Q4_K:
            return with_k_scales(k_nibble(16));
        case Q5_K:
            return with_k_scales(k_nibble(48) | field(16 + i % 32, run, 1) << 4);
        case Q6_K: {
            const u32 low = field(i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4);
            return {low | two_bits(128) << 4, block[192 + group] ^ 128u, 0, half(208)};
        }
        case IQ4_XS: {
            const u32 scale = field(4 + run / 2, run % 2 * 4, 4) | (half(2) >> 2 * run & 3) << 4;
            return {nibble(8 + 16 * run), scale, 0, half(0)};
        }
        case IQ3_S:
            return with_grid(block[2 + i / 4] | packed(66, i / 4, 1) << 8, packed(106, run, 4), packed(74, i, 1));
        case IQ3_XXS:
            return with_word(block[2 + i / 4], 66 + 4 * run);
        case IQ2_S:
            return with_grid(block[2 + i / 8] | packed(66, i / 8, 2) << 8, packed(74, group, 4), packed(34, i, 1));
        case IQ2_XS: {
            const u32 both = half(2 + i / 8 * 2);
            return with_grid(both % 512, packed(66, group, 4), even_sign(both / 512));
        }
        case IQ2_XXS:
            return with_word(block[2 + 8 * run + i / 8 % 4], 6 + 8 * run);
        case IQ1_S: {
            // The sign of the offset becomes the twelfth bit of the index, where IQ1_M has it.
            const u32 bits = half(34 + 2 * run);
            return with_grid(block[2 + i / 8] | (bits >> i / 8 % 4 * 3 & 7) << 8 | bits >> 15 << 11, bits >> 12 & 7, 0);
        }
        case IQ1_M: {
            const u32 d = field(49, 4, 4) | field(51, 4, 4) << 4 | field(53, 4, 4) << 8 | field(55, 4, 4) << 12;
            return {block[i / 8] | packed(32, i / 8, 4) << 8, half(48 + i / 64 * 2) >> group % 4 * 3 & 7, 0, d};
        }
        case MXFP4:
            return {nibble(1), block[0]};
        case NVFP4:
            // The NaN among the scales stands for 0.
            return {field(4 + 8 * group + i % 8, i / 8 % 2 * 4, 4), block[group] == 0x7f ? 0 : block[group] & 0x7fu};
        case Q2_0:
            return {packed(2, i, 2), half(0)};
        case Q1_0:
            return {0, half(0), 0, 0, 0, packed(2, i, 1) ^ 1};
        default:  // F16 and BF16
            return {half(0)};
    }
}
