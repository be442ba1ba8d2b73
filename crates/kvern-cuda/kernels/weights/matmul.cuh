// What the kernels for many tokens share. They are compiled for several sizes of `TOKENS`.
//
// A warp unpacks its own row tile from memory straight into registers, a slab at a time. The block
// shares that slab's activations, which are copied ahead into a ring.
#pragma once
#include <panel.cuh>
#include <weights/product.cuh>

constexpr u32 SLAB_BYTES = 2 * STEPS * PLANE_BYTES<TOKENS>;
constexpr u32 AHEAD = 2;

// The block's activations in shared memory, a slab in each place.
struct Ring {
    const u8* panels;
    u32 count;  // of slabs

#if HOPPER
    // With `wgmma`, warps wait only for signals, and so drift apart: some unpack while others multiply.
    // Otherwise each lane reads the ring itself, and a barrier frees half of the places at a time.
    static constexpr u32 PLACES = 8, COPIED_AHEAD = PLACES / 2;
    static constexpr bool SIGNALS_EMPTY = IS_ASYNCHRONOUS<TOKENS>;

    static DEVICE u64* full(u32 slab) { return (u64*)(shared_memory() + PLACES * SLAB_BYTES) + slab % PLACES; }
    static DEVICE u64* empty(u32 slab) { return full(slab) + PLACES; }

    DEVICE void start_copy(u32 slab) const {
        if (threadIdx.x != 0 || slab >= count) return;
        if (SIGNALS_EMPTY && slab >= PLACES) wait_for_signal(empty(slab), slab / PLACES - 1);
        start_bulk_copy(place(slab), panels + u64(slab) * SLAB_BYTES, SLAB_BYTES, full(slab));
    }

    DEVICE void prepare() const {
        if (threadIdx.x < PLACES) prepare_signal(full(threadIdx.x), 1), prepare_signal(empty(threadIdx.x), warps());
        __syncthreads();
    }

    // A warp has finished with the slab two before this one.
    DEVICE void wait(u32 slab) const {
        if (SIGNALS_EMPTY && slab >= 2 && lane() == 0) raise_signal(empty(slab - 2));
        if (!SIGNALS_EMPTY && slab % COPIED_AHEAD == 0) __syncthreads();
        start_copy(slab + COPIED_AHEAD);
        wait_for_signal(full(slab), slab / PLACES);
        __syncwarp();
    }
#else
    static constexpr u32 PLACES = 3, COPIED_AHEAD = 2;

    DEVICE void start_copy(u32 slab) const {
        for (u32 offset = 16 * threadIdx.x; offset < SLAB_BYTES && slab < count; offset += 16 * blockDim.x) {
            start_copy_16(place(slab) + offset, panels + u64(slab) * SLAB_BYTES + offset);
        }
        end_copy_group();
    }

    DEVICE void prepare() const {}

    DEVICE void wait(u32 slab) const {
        wait_for_copies<COPIED_AHEAD - 1>();
        __syncthreads();
        start_copy(slab + COPIED_AHEAD);
    }
#endif

    static DEVICE u8* place(u32 slab) { return shared_memory() + slab % PLACES * SLAB_BYTES; }
};

// A warp sums the products of `column_tiles` tiles from `tile` on with as many of the block's panels.
DEVICE void multiply(const WeightFormat& format, const u8* grid, const u8* tile, const u8* panels, u32 column_tiles,
                     Sums<TOKENS>& sums) {
    const Ring ring = {panels, SLABS * column_tiles};
    Slab slabs[AHEAD];
    TileScales scales;
    scales.fetch(format, tile);
    UNROLL for (u32 slab = 0; slab < AHEAD; slab++) slabs[slab].fetch(format, tile, slab);
    ring.prepare();
    format.fill_grid(grid);
    if (format.grid_bytes != 0) __syncthreads();
    wait_for_inputs();
    ROLLED for (u32 slab = 0; slab < Ring::COPIED_AHEAD; slab++) ring.start_copy(slab);
    sums.clear();

    uint4 weights[2][STEPS];
    ROLLED for (u32 column_tile = 0; column_tile < column_tiles; column_tile++) {
        const bool has_next = column_tile + 1 < column_tiles;
        const u8* next_tile = has_next ? tile + format.tile_bytes : tile;
        if (column_tile + 2 < column_tiles && lane() == 0)
            prefetch_range(next_tile + format.tile_bytes, format.tile_bytes);
        UNROLL for (u32 slab = 0; slab < SLABS; slab++) {
            // A small block has the registers to let the last slab's products run meanwhile.
            if (CONSTANT(overlaps_slabs)) sums.template wait<1>();
            else sums.template wait<0>();
            const SlabScales slab_scales = scales.of_slab(format, slab);
            slabs[slab % AHEAD].look_up(format, scales, slab);
            if (slab + 1 == SLABS) scales.fetch(format, next_tile);
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                weights[slab % 2][step] = step_weights(format, slabs[slab % AHEAD], slab_scales, step);
            }
            slabs[slab % AHEAD].fetch(format, slab + AHEAD < SLABS ? tile : next_tile, (slab + AHEAD) % SLABS);

            const u32 index = SLABS * column_tile + slab;
            ring.wait(index);
            sums.begin(weights[slab % 2]);
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                sums.multiply(weights[slab % 2][step], ring.place(index), step);
            }
            sums.end();
        }
        tile = next_tile;
    }
    sums.wait();
}

// A lane has the sums of `OWN_TOKENS` of the block's tokens, each for rows `g` and `g + 8`.
constexpr u32 OWN_TOKENS = TOKENS / 4;
DEVICE u32 own_token(u32 i) { return i / 2 * 8 + 2 * in_quad() + i % 2; }
DEVICE float& own_sum(Sums<TOKENS>& sums, u32 i, u32 half) { return sums.values[i / 2 * 4 + i % 2 + 2 * half]; }
