// Rounds the hidden values of a few tokens for `experts_down_few.cu`. The grid is `[groups of column tiles][tokens]`,
// and a warp takes a tile of its token's own wide matrix.
#include <experts/down.cuh>

struct RoundHidden {
    Down down;
    RoundedGroup* rounded;
};

KERNEL(round_hidden, RoundHidden) {
    start_next_kernel();
    const u32 wide_tile = blockIdx.x * warps() + uniform_warp(), token = blockIdx.y;
    if (wide_tile >= column_tiles()) return wait_for_inputs();
    const WidePart part(wide_tile, used());
    // The kernel before this one had waited for the logits before it let this one start.
    const float weight = __shfl_sync(ALL_LANES, p.down.router.choose(token, used()).weight, part.index);
    wait_for_inputs();
    float values[8];
    load_eight(p.down.hidden_of(token, part.index), part.column_tile * TILE_COLUMNS + own_column(), part.cols(),
               values);
    p.rounded[wide_tile * divide_up(gridDim.y, 8) + token / 8].put(token, Rounded(values, {}), weight);
}
