// How weights lie on the device. `unpack.cuh` has the one routine that unpacks every type.
//
// A matrix is `[row tiles][column tiles]` tiles of 16 rows by 256 columns, padded with zeros. A
// lane owns columns `64c` to `64c + 63` of rows `g` and `g + 8`, in four *slabs* of 16 columns. A
// slab is four *steps*, each the A operand of one tensor-core product. A tile holds, in order:
//
//   the low plane   `[slab][16-byte piece][lane]`: up to 32 bits of each code, or each grid index's low byte
//   the high plane  `[slab][lane]`: the 1 or 2 bits that are left of each code, or its sign
//   index bits      `[lane]` 2, 4 or 8 bytes: what is left of the grid indices
//   scale words     `[lane][1, 2 or 4]`
//   scale nibbles   `[lane]` u16
//   row factors     `[g][1 or 2]` f16 pairs for rows `g` and `g + 8`, where scales are integers;
//                   or for NVFP4 two f32, for the tile's upper and lower eight rows
//
// A weight is `scale * (code - zero) + minimum`. `src/tiles.rs` describes each type in these terms,
// and says what each kind of `Codes` and `Scaling` is.
#pragma once
#include <common.cuh>

constexpr u32 SLABS = 4;
constexpr u32 STEPS = 4;

struct WeightFormat {
    u32 low_bits, high_bits, codes, zero;
    u32 scaling, scale_words, scale_zero, has_minimum;
    u32 group;        // the weights that share a scale: 16, 32 or 64
    u32 index_bits;   // of a grid index, beyond its low byte
    u32 scale_shift;  // odd scales are divided by two this many times
    u32 nibbles_offset, factors_offset, tile_bytes;
    u32 grid_bytes;
    u32 grid_offset, grid_copies;  // in shared memory: one copy, or a power of two from 4 up

    DEVICE u32 high_offset() const { return 512 * low_bits; }
    // A lane has 16 grid indices for each bit of the low plane.
    DEVICE u32 lane_index_bytes() const { return 2 * low_bits * index_bits; }
    DEVICE u32 own_index_offset() const { return 512 * (low_bits + high_bits) + lane_index_bytes() * lane(); }
    DEVICE u32 words_offset() const { return 512 * (low_bits + high_bits) + WARP * lane_index_bytes(); }
    DEVICE bool has_nibbles() const { return factors_offset != nibbles_offset; }
    DEVICE bool has_row_factors() const { return scaling >= BYTES && scaling <= ODD_NIBBLES; }
    DEVICE bool has_float_scales() const { return scaling == EXPONENTS || scaling == E4M3; }
    DEVICE bool has_signs() const { return codes == SIGNED_GRID || codes == SIGNS; }
    // Whether a slab must go through `Slab::look_up`.
    DEVICE bool is_looked_up() const { return has_signs() || codes == OFFSET_GRID; }

    // Where word `index` of a lane's slab lies in the low plane.
    DEVICE u32 low_word_offset(u32 slab, u32 index) const {
        const u32 lane_bytes = min(4 * low_bits, 16u);
        return 128 * low_bits * slab + 512 * (index / 4) + lane_bytes * lane() + 4 * (index % 4);
    }

    DEVICE u32 high_word_offset(u32 slab) const { return high_offset() + 4 * high_bits * (WARP * slab + lane()); }

    // An entry of the grid has a byte for each of its weights.
    DEVICE u32 entry_bytes() const { return low_bits == 2 ? 4 : 8; }

    // The block puts the grid, if there is one, in shared memory, where it can be read after a barrier.
    // Each entry's copies lie side by side, so that lanes that read their own copies meet in no bank.
    DEVICE void fill_grid(const u8* grid) const {
        const u32 entry_shift = __ffs(entry_bytes() * grid_copies) - 1;
        UNROLL_8 for (u32 offset = 16 * threadIdx.x; offset < grid_bytes * grid_copies; offset += 16 * blockDim.x) {
            const u8* entry = grid + (offset >> entry_shift) * entry_bytes();
            uint4 piece;
            if (grid_copies == 1) {
                piece = load<uint4>(entry);
            } else if (entry_bytes() == 4) {
                piece.x = piece.y = piece.z = piece.w = load<u32>(entry);
            } else {
                const uint2 both = load<uint2>(entry);
                piece = {both.x, both.y, both.x, both.y};
            }
            store(shared_memory() + grid_offset + offset, piece);
        }
    }

    // A lane's own copy of an entry.
    DEVICE const u8* grid_entry(u32 index) const {
        return shared_memory() + grid_offset + entry_bytes() * (lane() & (grid_copies - 1)) +
               index * (entry_bytes() * grid_copies);
    }
};

#define WEIGHT_FORMAT(name)                                                                                   \
    WeightFormat {                                                                                            \
        CONSTANT(name##_low_bits), CONSTANT(name##_high_bits), CONSTANT(name##_codes), CONSTANT(name##_zero), \
            CONSTANT(name##_scaling), CONSTANT(name##_scale_words), CONSTANT(name##_scale_zero),              \
            CONSTANT(name##_has_minimum), CONSTANT(name##_group), CONSTANT(name##_index_bits),                \
            CONSTANT(name##_scale_shift), CONSTANT(name##_nibbles_offset), CONSTANT(name##_factors_offset),   \
            CONSTANT(name##_tile_bytes), CONSTANT(name##_grid_bytes), CONSTANT(name##_grid_offset),           \
            CONSTANT(name##_grid_copies)                                                                      \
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

// Four nibbles are stored in 16 bits, and used one in the low half of each byte of a word.
DEVICE u16 gather_nibbles(u32 bytes) { return bytes | bytes >> 12; }
DEVICE u32 spread_nibbles(u32 nibbles) { return (nibbles | nibbles << 12) & 0x0f0f0f0f; }

// How far up register `r` of a step must be moved for the three bits of an FP4 code's magnitude to
// be bits 9 to 11 of an f16, and for its sign to be bit 15.
DEVICE u32 fp4_magnitude_shift(u32 r) { return 3 * r; }
DEVICE u32 fp4_sign_shift(u32 r) { return r < 2 ? 3 * r : r - 1; }
