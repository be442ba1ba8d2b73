// Looks tokens up, exactly. The grid is `[tokens][column tiles]`, and a warp takes a slab.
#include <weights/tile.cuh>

struct Embed {
    const u8* tiles;
    const u32* tokens;
    float* output;  // [tokens][cols]
    u32 cols;
    float scale;
};

KERNEL(embed, Embed) {
    start_next_kernel();
    const WeightFormat format = WEIGHT_FORMAT(first);
    const u32 row = p.tokens[blockIdx.x], half = row / 8 % 2;
    const u8* tile = p.tiles + (u64(row / TILE_ROWS) * gridDim.y + blockIdx.y) * format.tile_bytes;
    Slab slab;
    TileScales stored;
    slab.fetch(format, tile, warp());
    stored.fetch(format, tile);
    wait_for_inputs();
    if (quad() != row % 8) return;

    const auto own = [&](u32 pair) { return from_f16(pair >> 16 * half); };
    float scale = 1.0f, minimum = 0.0f;
    UNROLL for (u32 index = 0; index < SLABS; index++) {
        if (index != warp() || format.scaling == UNSCALED) continue;
        const SlabScales found = stored.stored(format, index);
        const bool has_factors = format.scaling > HALVES;
        scale = own(found.scales) * (has_factors ? own(stored.scale_factors) : 1.0f);
        if (format.has_minimum) minimum = own(found.minimums) * (has_factors ? own(stored.minimum_factors) : 1.0f);
    }
    const u32 first_column = blockIdx.y * TILE_COLUMNS + 64 * in_quad() + 16 * warp();
    UNROLL for (u32 step = 0; step < STEPS; step++) {
        u32 pairs[4];
        slab.levels(format, step, pairs);
        UNROLL for (u32 n = 0; n < 8; n++) {
            const u32 r = n / 2, second = n % 2, column = first_column + 4 * step + 2 * (r / 2) + second;
            if (r % 2 != half || column >= p.cols) continue;
            const float level = format.low_bits == 32    ? __uint_as_float(slab.low[8 * step + n])
                                : format.codes == BFLOAT ? from_bf16(slab.low[4 * step + r] >> 16 * second)
                                                         : from_f16(pairs[r] >> 16 * second);
            p.output[u64(blockIdx.x) * p.cols + column] = (scale * level + minimum) * p.scale;
        }
    }
}
