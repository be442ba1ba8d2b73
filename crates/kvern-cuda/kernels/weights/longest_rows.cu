// Measures a matrix of gate and up rows once, as it is loaded: see `hidden_panels.cuh`. A warp takes a row tile.
#include <weights/unpack.cuh>

struct LongestRows {
    const u8* tiles;
    const u8* grid;
    u32* lengths;  // [gate, up]: f32, which start at 0
    u32 row_tiles, column_tiles;
};

KERNEL(longest_rows, LongestRows) {
    const WeightFormat format = WEIGHT_FORMAT(first);
    format.fill_grid(p.grid);
    __syncthreads();
    wait_for_inputs();
    const u32 row_tile = blockIdx.x * warps() + uniform_warp();
    if (row_tile >= p.row_tiles) return;

    float squares[2] = {};  // of rows `g` and `g + 8`
    ROLLED for (u32 column_tile = 0; column_tile < p.column_tiles; column_tile++) {
        const u8* tile = p.tiles + (u64(row_tile) * p.column_tiles + column_tile) * format.tile_bytes;
        TileScales scales;
        scales.fetch(format, tile);
        UNROLL for (u32 index = 0; index < SLABS; index++) {
            Slab slab;
            slab.fetch(format, tile, index);
            slab.look_up(format, scales, index);
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                u32 pairs[4];
                unpack(step_weights(format, slab, scales.of_slab(format, index), step), pairs);
                UNROLL for (u32 r = 0; r < 4; r++) {
                    const float first = first_f16(pairs[r]), second = second_f16(pairs[r]);
                    squares[r % 2] += first * first + second * second;
                }
            }
        }
    }
    UNROLL for (u32 half = 0; half < 2; half++) {
        const float longest = sqrtf(warp_max<4>(warp_sum<1, 4>(squares[half])));
        // Floats without a sign have the order of their bits.
        if (lane() == 0) atomicMax(p.lengths + half, __float_as_uint(longest));
    }
}
