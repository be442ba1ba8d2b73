// Looks tokens up, exactly. The grid is `[tokens][column tiles]`, and a warp takes a slab.
#include <weights/unpack.cuh>

struct Embed {
    const u8* tiles;
    const u8* grid;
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
    format.fill_grid(p.grid);
    if (format.grid_bytes != 0) __syncthreads();
    wait_for_inputs();
    if (quad() != row % 8) return;

    slab.look_up(format, stored, warp());
    float scale = 1.0f, minimum = 0.0f;
    UNROLL for (u32 n = 0; n < 2 * SLABS; n++) {
        if (n != 2 * warp() + half || format.scaling == UNSCALED) continue;
        scale = stored.scale(format, n / 2, n % 2) * stored.scale_factor(format, n % 2);
        if (format.has_minimum) minimum = stored.minimum(format, n / 2, n % 2) * stored.minimum_factor(format, n % 2);
    }
    const u32 first_column = blockIdx.y * TILE_COLUMNS + 64 * in_quad() + 16 * warp();
    UNROLL for (u32 step = 0; step < STEPS; step++) {
        u32 pairs[4];
        slab.levels(format, step, pairs);
        const auto value = [&](u32 r, u32 second) {
            const float level = format.low_bits == 32    ? __uint_as_float(slab.low[8 * step + 2 * r + second])
                                : format.codes == BFLOAT ? from_bf16(slab.low[4 * step + r] >> 16 * second)
                                                         : from_f16(pairs[r] >> 16 * second);
            return (scale * level + minimum) * p.scale;
        };
        float values[4];
        UNROLL for (u32 i = 0; i < 4; i++) values[i] = half ? value(i / 2 * 2 + 1, i % 2) : value(i / 2 * 2, i % 2);
        const u32 column = first_column + 4 * step;
        float* output = p.output + u64(blockIdx.x) * p.cols + column;
        if (p.cols % 4 == 0 && column < p.cols) store(output, pack(values));
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (p.cols % 4 != 0 && column + i < p.cols) output[i] = values[i];
        }
    }
}
