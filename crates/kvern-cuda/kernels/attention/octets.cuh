// Expands a cache to 16-bit floats, an *octet* at a time: 8 neighbours along the summed axis.
//
// Codes come out as the pairs (0, 4), (1, 5), (2, 6) and (3, 7), as they share bytes. Queries and
// weights are put in the same order. Levels are divided by their codec's peak.
#pragma once
#include <cache/pages.cuh>

// Where value `i` of an octet, or of a row of them, goes in that order.
DEVICE u32 paired_order(u32 i) { return i / 8 * 8 + 2 * (i % 4) + i / 4 % 2; }

// For each byte of two codes, their two levels: `[keys, values][256][copies]` at the start of
// shared memory. With a copy for each lane, no two lanes meet in a bank.
struct LevelTable {
    u32 copies, own_address;

    DEVICE explicit LevelTable(u32 side)
        : copies(CONSTANT(table_copies)),
          own_address(shared_address(shared_memory()) + 4 * (256 * side * copies + (lane() & (copies - 1)))) {}

    static DEVICE u32 bytes() { return 256 * 2 * 4 * CONSTANT(table_copies); }

    static DEVICE void fill(const Codec& codec, u32 side, bool as_bfloat) {
        if (!has_table(codec.coding.bits)) return;
        const u32 copies = CONSTANT(table_copies), quads = copies / 4;
        const float level = __fdividef(codec.levels[lane() % 16], codec.peak);
        // All threads go round equally often. If a shuffle might diverge, the driver serialises every later `wgmma`.
        ROLLED for (u32 done = 0; done < 256; done += blockDim.x) {
            const u32 byte = done + threadIdx.x;
            const float first = __shfl_sync(ALL_LANES, level, byte % 16),
                        second = __shfl_sync(ALL_LANES, level, byte / 16 % 16);
            const u32 pair = as_bfloat ? bf16_pair(first, second) : small_f16_pair(first, second);
            // Neighbours start at different copies, and so meet in no bank.
            UNROLL for (u32 i = 0; i < WARP / 4; i++) {
                if (i >= quads || byte >= 256) continue;
                const u32 index = (256 * side + byte) * quads + ((byte + i) & (quads - 1));
                store(shared_memory() + 16 * index, uint4{pair, pair, pair, pair});
            }
        }
    }

    // One dot product picks the byte, scales it and adds the address.
    DEVICE u32 pair(u32 nibbles, u32 byte) const {
        return load<u32>(at_shared_address(dot_bytes(nibbles, 4 * copies << 8 * byte, own_address)));
    }
};

// The words of its run that octet `octet` lies in. Two and four bits have no second.
DEVICE u32 low_word(u32 bits, u32 octet) { return bits == 8 ? 2 * octet : low_bits(bits) == 4 ? octet : octet / 2; }
DEVICE u32 high_word(u32 bits, u32 octet) { return bits == 8 ? 2 * octet + 1 : bits == 6 ? 4 + octet / 2 : 2; }

template <bool AS_BFLOAT> DEVICE uint4 expand_octet(const LevelTable& table, u32 bits, u32 octet, u32 low, u32 high) {
    u32 pairs[4];
    if (bits == 6) {
        // Each code goes to the top of a byte, which is then its level, as at eight bits.
        const u32 nibbles = low, tops = high >> 4 * (octet % 2);
        low = mask_and_merge(tops << 6, 0xc0c0c0c0, mask_and_merge(nibbles << 2, 0x3c3c3c3c, 0x02020202));
        high = mask_and_merge(tops << 4, 0xc0c0c0c0, mask_and_merge(nibbles >> 2, 0x3c3c3c3c, 0x02020202));
    }
    if (!has_table(bits)) {
        low ^= 0x80808080, high ^= 0x80808080;
        UNROLL for (u32 i = 0; i < 4; i++) {
            if constexpr (AS_BFLOAT) {
                // Under this exponent, the lowest bit of an f32 stands for 1/128.
                const auto level = [&](u32 word) {
                    return __uint_as_float(permute_bytes(word, 0x47800000, 0x7650 + i)) - 65537.0f;
                };
                pairs[i] = bf16_pair(level(low), level(high));
            } else {
                const u32 biased = mask_and_merge(permute_bytes(low, high, 0x0400 + 0x0101 * i), 0x00ff00ff, F16_1024S);
                pairs[i] =
                    pair_multiply_add(biased, small_f16_pair(1.0f / 128, 1.0f / 128), small_f16_pair(-9.0f, -9.0f));
            }
        }
        return pack(pairs);
    }
    u32 nibbles = low;
    if (bits < 4) {
        const u32 fields = low >> 4 * (octet % 2), tops = high >> 2 * octet;
        nibbles = mask_and_merge(fields << 2, 0x30303030, fields & 0x03030303);
        if (bits == 3) nibbles = mask_and_merge(tops << 5, 0x40404040, mask_and_merge(tops << 2, 0x04040404, nibbles));
    }
    UNROLL for (u32 i = 0; i < 4; i++) pairs[i] = table.pair(nibbles, i);
    return pack(pairs);
}

DEVICE uint4 scale_octet(uint4 levels, uint4 scales, uint4 means = {}) {
    return {pair_multiply_add(levels.x, scales.x, means.x), pair_multiply_add(levels.y, scales.y, means.y),
            pair_multiply_add(levels.z, scales.z, means.z), pair_multiply_add(levels.w, scales.w, means.w)};
}

// A warp makes a query's window column `index` of the B operands: `[strips][lane]`. One that does not exist is zeros.
DEVICE void store_query(const float* window, u32 index, uint4* operands, bool is_paired, bool exists = true) {
    ROLLED for (u32 octet = lane(); octet < 4 * CONSTANT(key_strips); octet += WARP) {
        const float4 a = exists ? load<float4>(window + 8 * octet) : float4{};
        const float4 b = exists ? load<float4>(window + 8 * octet + 4) : float4{};
        operands[octet / 4 * WARP + 4 * index + octet % 4] =
            is_paired ? uint4{f16_pair(a.x, b.x), f16_pair(a.y, b.y), f16_pair(a.z, b.z), f16_pair(a.w, b.w)}
                      : uint4{f16_pair(a.x, a.y), f16_pair(a.z, a.w), f16_pair(b.x, b.y), f16_pair(b.z, b.w)};
    }
}

// `sums[line][query] += octets[line] . b`, for a lane's four lines.
template <bool BF16> DEVICE void multiply_octets(float (&sums)[4][2], const uint4 (&octets)[4], uint4 b) {
    UNROLL for (u32 line = 0; line < 4; line += 2) {
        const uint4 upper = octets[line], lower = octets[line + 1];
        const uint4 first = {upper.x, lower.x, upper.y, lower.y}, second = {upper.z, lower.z, upper.w, lower.w};
        if constexpr (BF16) mma_bf16(sums[line], first, b.x, b.y), mma_bf16(sums[line], second, b.z, b.w);
        else mma_f16(sums[line], first, b.x, b.y), mma_f16(sums[line], second, b.z, b.w);
    }
}

// Turns four columns of each of eight rows into an octet for each column, in paired order.
DEVICE void transpose_rows(const uint2 (&rows)[8], uint4 (&octets)[4]) {
    UNROLL for (u32 n = 0; n < 4; n++) {
        u32 pairs[4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            pairs[i] = permute_bytes(n < 2 ? rows[i].x : rows[i].y, n < 2 ? rows[i + 4].x : rows[i + 4].y,
                                     n % 2 ? 0x7632 : 0x5410);
        }
        octets[n] = pack(pairs);
    }
}

// Rows of one head that are not coded: a dense page's, or a slot's.
struct DenseRows {
    const u8* start;
    u32 stride;
    Coding coding;

    DEVICE const u8* at(u64 row, u64 column) const {
        return start + row * (stride * (coding.bits / 8)) + column * (coding.bits / 8);
    }

    // Eight columns of a key as f16, in their own order. Beyond the stride they are zero.
    DEVICE uint4 key_octet(u64 row, u64 column) const {
        if (stride % STRIP != 0 && column >= stride) return {};
        if (coding.bits == 32) {
            const float4 a = load<float4>(at(row, column)), b = load<float4>(at(row, column + 4));
            return {f16_pair(a.x, a.y), f16_pair(a.z, a.w), f16_pair(b.x, b.y), f16_pair(b.z, b.w)};
        }
        const uint4 v = load<uint4>(at(row, column));
        if (!coding.is_bfloat) return v;
        return {bf16_to_f16_pair(v.x), bf16_to_f16_pair(v.y), bf16_to_f16_pair(v.z), bf16_to_f16_pair(v.w)};
    }

    // Four columns of a value as f16, or as bf16 if that is how they are stored.
    DEVICE uint2 value_columns(u64 row, u64 column) const {
        if (stride % STRIP != 0 && column >= stride) return {};
        if (coding.bits != 32) return load<uint2>(at(row, column));
        const float4 v = load<float4>(at(row, column));
        return {f16_pair(v.x, v.y), f16_pair(v.z, v.w)};
    }

    // The octets of eight rows in four neighbouring columns.
    DEVICE void value_octets(u64 row, u64 column, uint4 (&octets)[4]) const {
        uint2 rows[8];
        UNROLL for (u32 i = 0; i < 8; i++) rows[i] = value_columns(row + i, column);
        transpose_rows(rows, octets);
    }
};

// How a side holds a sequence's sinks and open page.
DEVICE Coding open_coding(Coding coding) { return coding.family == SEALED ? Coding{DENSE, 16, false} : coding; }

// Where a head is read in a page: its own rows if they are dense, or else the whole page.
DEVICE const u8* head_in_page(const Pages& pages, Coding coding, u32 page, u32 head) {
    return pages.page(page) + (coding.family == DENSE ? head * PAGE_TOKENS * pages.stride * (coding.bits / 8) : 0);
}
