// Rearranges rows of GGUF blocks into tiles. A warp writes a tile, and the grid is `[blocks][experts]`.
#include <weights/gguf.cuh>
#include <weights/tile.cuh>

struct Repack {
    // The rows for a tile's upper and lower halves: one matrix, or a gate and an up matrix.
    const u8* halves[2];
    u8* tiles;
    u64 row_bytes;
    u64 expert_bytes;  // from one expert's rows to the next one's
    WeightFormat format;
    u32 type, block_shift, block_bytes;  // a block has `1 << block_shift` weights
    u32 rows[2];
    float matrix_scales[2];
    u32 rows_per_tile;  // how far each half moves on for the next row tile: 16, or 8 for two matrices
    u32 cols, tile_count, padding;
};

// The weights of a tile that one lane owns.
struct OwnWeights {
    const Repack& p;
    u32 row, first_column;
    const u8 *upper, *lower;  // that row of each half

    DEVICE StoredWeight operator()(u32 half, u32 own_column) const {
        const u32 column = first_column + own_column;
        if (row >= p.rows[half] || column >= p.cols) return StoredWeight{};
        const u8* block = (half ? lower : upper) + (column >> p.block_shift) * p.block_bytes;
        return read_weight(p.type, block, column & ((1 << p.block_shift) - 1));
    }
};

// Writes the low and high planes and the index bits, as `Slab` in `unpack.cuh` reads them.
DEVICE void store_codes(const WeightFormat& format, const OwnWeights& weights, u8* tile) {
    u32 index_bits[2] = {};
    ROLLED for (u32 slab = 0; slab < SLABS; slab++) {
        u32 low[32] = {}, high[2] = {};
        ROLLED for (u32 n = 0; n < 32; n++) {
            const u32 step = n / 8, r = n / 2 % 4, second = n % 2;
            const StoredWeight weight = weights(r % 2, 16 * slab + 4 * step + 2 * (r / 2) + second);
            const u32 code = weight.code;
            const auto put = [&](u32* plane, u32 width, u32 bits) {
                const u32 in_nibble = width * step / 4 * 32 + 16 * second + 4 * r + width * step % 4;
                const u32 start = width <= 4 ? in_nibble : width * n;
                plane[start / 32] |= bits << start % 32;
            };
            if (format.is_looked_up()) {
                // All the weights of an entry give the same index.
                const u32 byte = 2 * (step * format.low_bits / 2) + r % 2;
                const u32 start = (slab * format.low_bits + byte / 4) * format.index_bits;
                low[byte / 4] |= code % 256 << 8 * (byte % 4);
                index_bits[start / 8] |= code / 256 << (8 * (byte % 4) + start % 8);
                high[0] |= weight.sign << (16 * second + 15 - 4 * step - r);
            } else if (format.codes == FP4) {
                const u32 bits = code % 8 << (9 - fp4_magnitude_shift(r)) | code / 8 << (15 - fp4_sign_shift(r));
                low[step] |= bits << 16 * second;
            } else {
                put(low, format.low_bits, format.high_bits ? code % (1 << format.low_bits) : code);
                if (format.high_bits) put(high, format.high_bits, code >> format.low_bits);
            }
        }
        ROLLED for (u32 i = 0; i < format.low_bits; i++) store(tile + format.low_word_offset(slab, i), low[i]);
        ROLLED for (u32 i = 0; i < format.high_bits; i++) store(tile + format.high_word_offset(slab) + 4 * i, high[i]);
    }
    u8* indices = tile + format.own_index_offset();
    if (format.lane_index_bytes() == 2) store(indices, gather_nibbles(index_bits[0]));
    ROLLED for (u32 i = 0; i < format.lane_index_bytes() / 4; i++) store(indices + 4 * i, index_bits[i]);
}

// Writes the rest, as `TileScales` reads it.
DEVICE void store_scales(const WeightFormat& format, const OwnWeights& weights, u8* tile) {
    u32 words[4] = {}, factors[2] = {};
    const u32 count = 2 * 64 / format.group, width = format.scaling == HALVES ? 16 : 8;
    const auto put = [&](u32 field, u32 bits) { words[field * width / 32] |= bits << field * width % 32; };
    ROLLED for (u32 field = 0; field < count; field++) {
        const StoredWeight found = weights(field % 2, field / 2 * format.group);
        put(field, format.scaling == NIBBLES ? found.scale | found.minimum << 4 : found.scale);
        if (format.has_minimum && format.scaling != NIBBLES) put(count + field, found.minimum);
        factors[0] |= found.scale_factor << 16 * (field % 2);
        factors[1] |= found.minimum_factor << 16 * (field % 2);
    }
    if (format.has_nibbles()) {
        const u32 bytes = format.scaling == SIX_BITS ? words[1] : words[0];
        store(tile + format.nibbles_offset + 2 * lane(), gather_nibbles(bytes & 0x0f0f0f0f));
    }
    if (format.scaling == SIX_BITS) words[0] |= (words[1] & 0x30303030) << 2;
    if (format.scaling == ODD_NIBBLES) words[0] |= words[1] << 4;
    ROLLED for (u32 i = 0; i < format.scale_words; i++) {
        store(tile + format.words_offset() + 4 * (format.scale_words * lane() + i), words[i]);
    }
    if (format.has_row_factors() && in_quad() <= format.has_minimum) {
        store(tile + format.factors_offset + 4 * ((1 + format.has_minimum) * quad() + in_quad()), factors[in_quad()]);
    }
    if (format.scaling == E4M3 && lane() < 2)
        store(tile + format.factors_offset + 4 * lane(), weights.p.matrix_scales[lane()]);
}

KERNEL(repack, Repack) {
    wait_for_inputs();
    const u32 index = blockIdx.x * warps() + warp(), column_tiles = divide_up(p.cols, TILE_COLUMNS);
    if (index >= p.tile_count) return;
    u8* tile = p.tiles + (u64(blockIdx.y) * p.tile_count + index) * p.format.tile_bytes;
    const u32 row = index / column_tiles * p.rows_per_tile + quad();
    const u64 offset = blockIdx.y * p.expert_bytes + row * p.row_bytes;
    const OwnWeights weights = {p, row, index % column_tiles * TILE_COLUMNS + 64 * in_quad(), p.halves[0] + offset,
                                p.halves[1] + offset};
    store_codes(p.format, weights, tile);
    if (p.format.scaling != UNSCALED) store_scales(p.format, weights, tile);
}
