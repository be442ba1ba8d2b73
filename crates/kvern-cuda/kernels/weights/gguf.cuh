// Reads one weight from a block in GGUF's layout, which `kvern-formats` describes.
#pragma once
#include <common.cuh>

// By their ids in a file.
enum GgufType : u32 {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
};

// A weight in the terms of `tile.cuh`. Codes and integer scales are biased to be unsigned.
struct StoredWeight {
    u32 code;
    u32 scale, minimum;                // f16 or integers
    u32 scale_factor, minimum_factor;  // f16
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
        default:
            return {half(0)};
    }
}
