// The down products of a few tokens' experts, added to the stream or stored: see `matvec.cuh`.
//
// The grid is `[blocks][tokens]`. A token's slots lie side by side as the column tiles of one wide
// matrix, so a block sums over all of them in a fixed order.
#include <experts/router.cuh>
#include <experts/stack.cuh>
#include <weights/matvec.cuh>

struct ExpertsDown {
    Router router;
    Stack stacks[2];  // the routed experts' in the first format, and the shared one's in the second
    Grids grids;
    const float* hidden;  // as in `experts_up.cu`
    float* stream;        // [tokens][rows]
    u32 hidden_pitch, slot_pitch;
};

// Where one of the wide matrix's column tiles comes from.
struct Part {
    u32 slot, column_tile;
    bool is_shared;

    DEVICE explicit Part(u32 wide_tile) {
        slot = min(DIVIDED(wide_tile, routed_tiles), used());
        column_tile = wide_tile - slot * CONSTANT(routed_tiles);
        is_shared = CONSTANT(has_shared) && slot == used();
    }
};

KERNEL(experts_down, ExpertsDown) {
    const u32 token = blockIdx.y;
    const Stack& routed = p.stacks[0];
    const u32 turns = divide_up(routed.row_tiles - blockIdx.x, gridDim.x);
    const Shared shared;
    Choice* choices = (Choice*)(shared_memory() + CONSTANT(choices_offset));

    // The kernel before this one had waited for the logits before it let this one start.
    if (uniform_warp() == 0) choices[lane()] = p.router.choose(token, used());
    const auto tiles = own_tiles(turns, [&](u32 turn, u32 wide_tile) {
        const Part part(wide_tile);
        const u32 row_tile = turn * gridDim.x + blockIdx.x;
        const u32 index =
            row_tile * (part.is_shared ? CONSTANT(shared_tiles) : CONSTANT(routed_tiles)) + part.column_tile;
        const u8* start = part.is_shared ? p.stacks[1].tiles : routed.tiles_of(choices[part.slot].expert);
        return Tile{start + u64(index) * Tile::tile_bytes(part.is_shared), part.is_shared};
    });
    p.grids.fill();
    shared.clear(turns);
    __syncthreads();
    tiles.start_copies(0, Ring::DEPTH);
    // The biases start the sums of class 0.
    if (CONSTANT(has_bias)) {
        ROLLED for (u32 i = threadIdx.x; i < turns * TILE_ROWS; i += WARP * block_warps()) {
            const u32 turn = i / TILE_ROWS;
            const u32 row = min((turn * gridDim.x + blockIdx.x) * TILE_ROWS + i % TILE_ROWS, routed.output.rows - 1);
            float sum = 0.0f;
            UNROLL_4 for (u32 slot = 0; slot < used(); slot++) {
                sum += choices[slot].weight * routed.output_of(choices[slot].expert).biases[0][row];
            }
            shared.sum(turn, 0, i % TILE_ROWS) = sum;
        }
    }
    wait_for_inputs();
    start_next_kernel();

    const auto columns_of = [&](u32 wide_tile) {
        const Part part(wide_tile);
        return Columns{p.hidden + u64(token) * p.hidden_pitch + part.slot * p.slot_pitch,
                       part.column_tile * TILE_COLUMNS, part.is_shared ? CONSTANT(shared_cols) : CONSTANT(routed_cols),
                       choices[part.slot].weight};
    };
    round_activations(shared, nullptr, columns_of, [] {});
    __syncthreads();
    multiply_expert(tiles, shared);
    const Output output = {{}, routed.output.rows};
    finish_rows(shared, turns, 1, 0.0f, [&](u32 turn, float upper, float lower) {
        output.finish(p.stream + u64(token) * output.rows, turn * gridDim.x + blockIdx.x, quad(), upper, lower);
    });
}
