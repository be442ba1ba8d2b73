// The gate and up products of a few tokens' experts: see `matvec.cuh`.
//
// The grid is `[the blocks of each routed slot, then of the shared expert][tokens]`. Each block
// chooses its token's experts for itself, so no kernel comes between the router's product and this.
#include <experts/router.cuh>
#include <experts/stack.cuh>
#include <weights/matvec.cuh>

struct ExpertsUp {
    Router router;
    Stack stacks[2];  // the routed experts' in the first format, and the shared one's in the second
    Grids grids;
    const float* input;  // [tokens][cols]
    const float* norm;   // [cols]
    float* hidden;       // [tokens][hidden_pitch]: for each slot in turn, `slot_pitch` apart
    u32 hidden_pitch, slot_pitch;
    u32 slot_blocks[2];  // by stack; 0 for one that this launch leaves out
    float epsilon;
    u32 padding;
};

KERNEL(experts_up, ExpertsUp) {
    const u32 token = blockIdx.y, cols = CONSTANT(cols);
    const bool is_shared = blockIdx.x >= used() * p.slot_blocks[0];
    const u32 slot = is_shared ? used() : blockIdx.x / p.slot_blocks[0];
    const u32 block = blockIdx.x - slot * p.slot_blocks[0], blocks = p.slot_blocks[is_shared];
    const Stack& stack = p.stacks[is_shared];
    const u32 turns = divide_up(stack.row_tiles - block, blocks);
    const Shared shared;
    u32* chosen = (u32*)(shared_memory() + CONSTANT(choices_offset));

    const u8* start = stack.tiles;
    const auto tiles = own_tiles(turns, [&](u32 turn, u32 column_tile) {
        const u32 index = (turn * blocks + block) * column_tiles() + column_tile;
        return Tile{start + u64(index) * Tile::tile_bytes(is_shared), is_shared};
    });
    if (is_shared) tiles.start_copies(0, Ring::DEPTH);
    p.grids.fill();
    if (32 * threadIdx.x < cols) prefetch_line(p.norm + 32 * threadIdx.x);
    shared.clear(turns);
    wait_for_inputs();
    start_next_kernel();

    // The last warp chooses while the others' activations are on their way.
    const auto choose = [&] {
        if (is_shared) return;
        if (tiles.ring.own_warp + 1 == block_warps()) {
            const u32 expert = p.router.choose(token, slot + 1).expert;
            if (lane() == slot) *chosen = expert;
        }
        __syncthreads();
        start = stack.tiles_of(*chosen);
        tiles.start_copies(0, Ring::DEPTH);
    };
    const auto columns_of = [&](u32 column_tile) {
        return Columns{p.input + token * cols, column_tile * TILE_COLUMNS, cols};
    };
    round_activations(shared, p.norm, columns_of, choose);
    __syncthreads();

    const u32 expert = is_shared ? 0 : *chosen;
    const Output output = stack.output_of(expert);
    const float* bias = threadIdx.x % 2 ? output.biases[1] : output.biases[0];
    if (CONSTANT(has_bias) && threadIdx.x < 2 * turns && bias) {
        const u32 rows_per_tile = CONSTANT(finish) == GATE_PAIRS ? TILE_ROWS / 2 : TILE_ROWS;
        prefetch_line(bias + (threadIdx.x / 2 * blocks + block) * rows_per_tile);
    }
    multiply_expert(tiles, shared);
    float* hidden = p.hidden + u64(token) * p.hidden_pitch + slot * p.slot_pitch;
    finish_rows(shared, turns, cols, p.epsilon, [&](u32 turn, float upper, float lower) {
        output.finish(hidden, turn * blocks + block, quad(), upper, lower);
    });
}
