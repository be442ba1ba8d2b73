// The gate and up products of one token's experts: see `up.cuh` and `matvec.cuh`.
//
// The grid is `[blocks][tokens]`, and a block takes a range of its token's tall matrix. Each block chooses the
// experts for itself, so no kernel comes between the router's product and this.
#include <experts/up.cuh>
#include <experts/lone.cuh>

struct ExpertsUp {
    Up up;
    const float* input;  // [tokens][cols]
    const float* norm;   // [cols]
    u32 block_turns;
    float epsilon;
};

KERNEL(experts_up, ExpertsUp) {
    const u32 token = blockIdx.y, cols = CONSTANT(cols), first = blockIdx.x * p.block_turns;
    const u32 turns = min(p.block_turns, p.up.tall_tiles(used()) - first);
    const auto part_of = [&](u32 turn) { return TallPart(first + min(turn, turns - 1), used()); };
    const bool is_all_shared = part_of(0).is_shared;
    const Shared shared;
    u32* chosen = (u32*)(shared_memory() + CONSTANT(choices_offset));  // [slots]

    const auto tiles =
        own_tiles(turns, [&](u32 turn, u32 column_tile) { return p.up.tile(part_of(turn), chosen, column_tile); });
    if (is_all_shared) tiles.start_copies(0, Ring::DEPTH);
    p.up.grids.fill();
    if (32 * threadIdx.x < cols) prefetch_line(p.norm + 32 * threadIdx.x);
    shared.fill_zeros();
    wait_for_inputs();
    start_next_kernel();

    // The last warp chooses while the others' activations are on their way.
    const auto choose = [&] {
        if (is_all_shared) return;
        if (tiles.ring.own_warp + 1 == block_warps())
            chosen[lane()] = p.up.router.choose(token, part_of(turns - 1).index + 1).expert;
        __syncthreads();
        tiles.start_copies(0, Ring::DEPTH);
    };
    const auto columns_of = [&](u32 column_tile) {
        return Columns{p.input + token * cols, column_tile * TILE_COLUMNS, cols};
    };
    round_activations(shared, p.norm, columns_of, choose);
    __syncthreads();

    if (CONSTANT(has_bias) && threadIdx.x < 2 * turns) {
        const TallPart part = part_of(threadIdx.x / 2);
        const Output output = p.up.output(part, chosen);
        const float* bias = threadIdx.x % 2 ? output.biases[1] : output.biases[0];
        const u32 rows_per_tile = CONSTANT(finish) == GATE_PAIRS ? TILE_ROWS / 2 : TILE_ROWS;
        if (bias) prefetch_line(bias + part.row_tile * rows_per_tile);
    }
    multiply_tiles(tiles, shared);
    const float scale = shared.norm_factor(cols, p.epsilon);
    __syncthreads();
    ROLLED for (u32 turn = tiles.ring.own_warp; turn < turns; turn += block_warps()) {
        const TallPart part = part_of(turn);
        const float sum = __fmul_rn(add_in_order(0.0f, &shared.sum(turn, 0, lane() % TILE_ROWS)), scale);
        const float lower = from_lane_xor(sum, 8);
        if (lane() < 8)
            p.up.output(part, chosen).finish(p.up.hidden_of(token, part.index), part.row_tile, lane(), sum, lower);
    }
}
