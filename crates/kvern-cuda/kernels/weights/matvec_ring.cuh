// How the kernels for a few tokens read their weights, which is what takes their time.
//
// A block takes a few row tiles, in *turns*, and its warps take those tiles' column tiles one after
// another. Each warp copies its tiles ahead into a ring.
//
// A row's sum must not depend on the turn, since other steps have other grids. So column tiles fall
// into *classes*, by their remainder over the warps. In any turn one warp adds up a class, in order. In a
// mixture each tile is a class, since the kernels for several tokens share tiles out in other ways.
#pragma once
#include <weights/product.cuh>

DEVICE u32 column_tiles() { return CONSTANT(column_tiles); }
DEVICE u32 block_warps() { return CONSTANT(warps); }
DEVICE u32 classes() { return CONSTANT(classes); }
DEVICE u32 class_of(u32 column_tile) { return REMAINDER(column_tile, classes); }

// A tile in memory, and which of the launch's two formats it has.
struct Tile {
    const u8* start;
    bool is_second_format;

    DEVICE u32 bytes() const { return tile_bytes(is_second_format); }

    static DEVICE u32 tile_bytes(bool is_second_format) {
        return CONSTANT(has_second_format) && is_second_format ? CONSTANT(second_tile_bytes)
                                                               : CONSTANT(first_tile_bytes);
    }
};

// Calls `use` with the format of a tile.
template <class Use> DEVICE void with_format(bool is_second_format, Use use) {
    if (CONSTANT(has_second_format) && is_second_format) use(WEIGHT_FORMAT(second));
    else use(WEIGHT_FORMAT(first));
}

// A warp's tiles on their way from memory. Rings come first in shared memory, and their signals last.
struct Ring {
    u32 own_warp;

    static constexpr u32 DEPTH = RING_DEPTH;

    DEVICE u32 index(u32 count) const { return own_warp * DEPTH + count % DEPTH; }
    DEVICE u8* place(u32 count) const { return shared_memory() + index(count) * CONSTANT(place_bytes); }

#if HOPPER
    DEVICE u64* signal(u32 count) const { return (u64*)(shared_memory() + CONSTANT(ring_bytes)) - 1 - index(count); }

    DEVICE void prepare() const {
        if (lane() < DEPTH) prepare_signal(signal(lane()), 1);
        __syncwarp();
    }

    DEVICE void start_copy(u32 count, Tile tile, bool exists) const {
        if (exists && lane() == 0) start_bulk_stream(place(count), tile.start, tile.bytes(), signal(count));
    }

    DEVICE void wait(u32 count) const { wait_for_signal(signal(count), count / DEPTH); }
#else
    DEVICE void prepare() const {}

    DEVICE void start_copy(u32 count, Tile tile, bool exists) const {
        UNROLL_4 for (u32 offset = 16 * lane(); offset < tile.bytes() && exists; offset += 16 * WARP) {
            start_copy_16(place(count) + offset, tile.start + offset);
        }
        end_copy_group();
    }

    DEVICE void wait(u32) const {
        wait_for_copies<DEPTH - 1>();
        __syncwarp();
    }
#endif
};

// One warp's share of the block's tiles, which `tile_of(turn, column tile)` finds. They are
// numbered along the row tiles, and the warp takes every `block_warps`-th.
template <class TileOf> struct OwnTiles {
    Ring ring;
    u32 block_tiles;
    TileOf tile_of;

    DEVICE Tile tile(u32 index) const { return tile_of(DIVIDED(index, column_tiles), REMAINDER(index, column_tiles)); }

    DEVICE void start_copy(u32 count) const {
        const u32 index = count * block_warps() + ring.own_warp;
        ring.start_copy(count, tile(index), index < block_tiles);
    }

    // Starts to copy the warp's tiles from the `first`-th to before the `end`-th.
    DEVICE void start_copies(u32 first, u32 end) const {
        ROLLED for (u32 count = first; count < end; count++) start_copy(count);
    }

    // Once the ring has been filled, calls `use(format, tile, turn, column tile)` for each tile as it
    // arrives, and `expect(column tile)` before it waits for that.
    template <class Expect, class Use> DEVICE void for_each(Expect expect, Use use) const {
        ROLLED for (u32 count = 0, index = ring.own_warp; index < block_tiles; count++, index += block_warps()) {
            const bool is_second_format = CONSTANT(has_second_format) && tile(index).is_second_format;
            const u32 turn = DIVIDED(index, column_tiles), column_tile = index - turn * column_tiles();
            expect(column_tile);
            ring.wait(count);
            with_format(is_second_format,
                        [&](const WeightFormat& format) { use(format, ring.place(count), turn, column_tile); });
            __syncwarp();
            start_copy(count + Ring::DEPTH);
        }
    }
};

// The warp's tiles of a block with so many turns, with its ring ready.
template <class TileOf> DEVICE OwnTiles<TileOf> own_tiles(u32 turns, TileOf tile_of) {
    const Ring ring = {uniform_warp()};
    ring.prepare();
    return {ring, turns * column_tiles(), tile_of};
}

// A block's share of one matrix. Row tiles are dealt out in turn, so that all blocks together read
// from front to back.
struct OwnRows {
    const u8* start;
    u32 block, blocks, turns, is_second_format;

    DEVICE explicit OwnRows(const Target& target)
        : start(target.tiles),
          block(blockIdx.x - target.first_worker),
          blocks(target.workers),
          turns(divide_up(target.row_tiles - block, blocks)),
          is_second_format(target.is_second_format) {}

    DEVICE u32 row_tile(u32 turn) const { return turn * blocks + block; }

    DEVICE Tile operator()(u32 turn, u32 column_tile) const {
        const u32 index = row_tile(turn) * column_tiles() + column_tile;
        return {start + u64(index) * Tile::tile_bytes(is_second_format), is_second_format != 0};
    }
};

// Some of the next product's weights, which are brought into the L2 cache while the memory would
// otherwise rest between two kernels. Each warp of the grid asks for one piece.
struct NextWeights {
    const u8* start;
    u32 piece_bytes, pitch;

    DEVICE void prefetch() const {
        if (HOPPER && piece_bytes != 0 && lane() == 0)
            prefetch_range(start + u64(warp() * gridDim.x + blockIdx.x) * pitch, piece_bytes);
    }
};

// Adds a row's products with all the column tiles to `sum`, in order. `products` is the first's.
DEVICE float add_in_order(float sum, const float* products) {
    UNROLL_8 for (u32 tile = 0; tile < column_tiles(); tile++) sum += products[TILE_ROWS * tile];
    return sum;
}

// A warp finds the factor of any norm over `cols`, from each column tile's `squares_of`.
template <class SquaresOf> DEVICE float norm_scale(u32 cols, float epsilon, SquaresOf squares_of) {
    if (!CONSTANT(has_norm)) return 1.0f;
    float squares = 0.0f;
    ROLLED for (u32 i = lane(); i < column_tiles(); i += WARP) squares += squares_of(i);
    return rsqrtf(fmaf(warp_sum(squares), __fdividef(1.0f, cols), epsilon));
}
