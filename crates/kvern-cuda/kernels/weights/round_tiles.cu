// Rounds the activations of a few tokens for `matvec_few.cu`. The grid is `[groups of column tiles][tokens]`,
// and a warp takes a tile.
#include <weights/rounding.cuh>

struct Round {
    const float* input;  // [tokens][cols]
    const float* norm;   // [cols]
    RoundedGroup* rounded;
};

KERNEL(round_tiles, Round) {
    start_next_kernel();
    const u32 cols = CONSTANT(cols), column_tile = blockIdx.x * warps() + uniform_warp(), token = blockIdx.y;
    const u32 column = column_tile * TILE_COLUMNS + own_column();
    if (column_tile >= divide_up(cols, TILE_COLUMNS)) return wait_for_inputs();
    float values[8], weights[8];
    if (CONSTANT(has_norm)) load_eight(p.norm, column, cols, weights);
    wait_for_inputs();
    load_eight(p.input + token * cols, column, cols, values);
    p.rounded[column_tile * divide_up(gridDim.y, 8) + token / 8].put(token, Rounded(values, weights));
}
