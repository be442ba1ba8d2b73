// The down products of one token's experts, added to the stream or stored: see `down.cuh` and `matvec.cuh`.
//
// The grid is `[blocks][tokens]`, and a block takes some row tiles of its token's wide matrix.
#include <experts/down.cuh>
#include <experts/lone.cuh>

KERNEL(experts_down, Down) {
    const u32 token = blockIdx.y, turns = divide_up(p.stacks[0].row_tiles - blockIdx.x, gridDim.x);
    const auto row_tile_of = [](u32 turn) { return turn * gridDim.x + blockIdx.x; };
    const Shared shared;
    Choice* choices = (Choice*)(shared_memory() + CONSTANT(choices_offset));

    // The kernel before this one had waited for the logits before it let this one start.
    if (uniform_warp() == 0) choices[lane()] = p.router.choose(token, used());
    const auto tiles = own_tiles(turns, [&](u32 turn, u32 wide_tile) {
        const WidePart part(wide_tile, used());
        return p.tile(part, choices[part.index].expert, row_tile_of(turn));
    });
    p.grids.fill();
    shared.fill_zeros();
    __syncthreads();
    tiles.start_copies(0, Ring::DEPTH);
    const auto bias_of = [&](u32 turn) { return p.bias(choices, row_tile_of(turn) * TILE_ROWS + lane() % TILE_ROWS); };
    const u32 first_turn = tiles.ring.own_warp;
    const float first_bias = first_turn < turns ? bias_of(first_turn) : 0.0f;
    wait_for_inputs();
    start_next_kernel();

    const auto columns_of = [&](u32 wide_tile) {
        const WidePart part(wide_tile, used());
        return Columns{p.hidden_of(token, part.index), part.column_tile * TILE_COLUMNS, part.cols(),
                       choices[part.index].weight};
    };
    round_activations(shared, nullptr, columns_of, [] {});
    __syncthreads();
    multiply_tiles(tiles, shared);
    __syncthreads();
    ROLLED for (u32 turn = first_turn; turn < turns; turn += block_warps()) {
        const float bias = turn == first_turn ? first_bias : bias_of(turn);
        p.finish(token, row_tile_of(turn), add_in_order(bias, &shared.sum(turn, 0, lane() % TILE_ROWS)),
                 lane() < TILE_ROWS);
    }
}
