// The gate and up products of a few tokens' experts: see `matvec.cuh`.
//
// The grid is `[blocks][tokens]`. A token's slots lie one above the other as the row tiles of one tall
// matrix, of which a block takes a range. Each block chooses its token's experts for itself, so no
// kernel comes between the router's product and this.
#include <experts/router.cuh>
#include <experts/stack.cuh>
#include <weights/matvec.cuh>

struct ExpertsUp {
    Router router;
    // The routed experts' in the first format, and the shared one's in the second. One that this launch
    // leaves out has no row tiles.
    Stack stacks[2];
    Grids grids;
    const float* input;  // [tokens][cols]
    const float* norm;   // [cols]
    float* hidden;       // [tokens][hidden_pitch]: for each slot in turn, `slot_pitch` apart
    u32 hidden_pitch, slot_pitch;
    u32 block_turns;
    float epsilon;
};

// Where one of the tall matrix's row tiles comes from.
struct Part {
    u32 slot, row_tile;
    bool is_shared;

    static DEVICE u32 routed_tiles() { return used() * CONSTANT(slot_tiles); }

    DEVICE explicit Part(u32 tall_tile) {
        is_shared = CONSTANT(has_shared) && tall_tile >= routed_tiles();
        slot = is_shared ? used() : min(DIVIDED(tall_tile, slot_tiles), used() - 1);
        row_tile = tall_tile - slot * CONSTANT(slot_tiles);
    }
};

KERNEL(experts_up, ExpertsUp) {
    const u32 token = blockIdx.y, cols = CONSTANT(cols), first = blockIdx.x * p.block_turns;
    const u32 turns = min(p.block_turns, Part::routed_tiles() + p.stacks[1].row_tiles - first);
    const bool is_all_shared = Part(first).is_shared;
    const Shared shared;
    u32* chosen = (u32*)(shared_memory() + CONSTANT(choices_offset));  // [slots]

    const auto tiles = own_tiles(turns, [&](u32 turn, u32 column_tile) {
        const Part part(first + min(turn, turns - 1));
        const u8* start = part.is_shared ? p.stacks[1].tiles : p.stacks[0].tiles_of(chosen[part.slot]);
        const u32 index = part.row_tile * column_tiles() + column_tile;
        return Tile{start + u64(index) * Tile::tile_bytes(part.is_shared), part.is_shared};
    });
    if (is_all_shared) tiles.start_copies(0, Ring::DEPTH);
    p.grids.fill();
    if (32 * threadIdx.x < cols) prefetch_line(p.norm + 32 * threadIdx.x);
    shared.clear(turns);
    wait_for_inputs();
    start_next_kernel();

    // The last warp chooses while the others' activations are on their way.
    const auto choose = [&] {
        if (is_all_shared) return;
        if (tiles.ring.own_warp + 1 == block_warps())
            chosen[lane()] = p.router.choose(token, Part(first + turns - 1).slot + 1).expert;
        __syncthreads();
        tiles.start_copies(0, Ring::DEPTH);
    };
    const auto columns_of = [&](u32 column_tile) {
        return Columns{p.input + token * cols, column_tile * TILE_COLUMNS, cols};
    };
    round_activations(shared, p.norm, columns_of, choose);
    __syncthreads();

    const auto output_of = [&](const Part& part) {
        return part.is_shared ? p.stacks[1].output : p.stacks[0].output_of(chosen[part.slot]);
    };
    if (CONSTANT(has_bias) && threadIdx.x < 2 * turns) {
        const Part part(first + threadIdx.x / 2);
        const Output output = output_of(part);
        const float* bias = threadIdx.x % 2 ? output.biases[1] : output.biases[0];
        const u32 rows_per_tile = CONSTANT(finish) == GATE_PAIRS ? TILE_ROWS / 2 : TILE_ROWS;
        if (bias) prefetch_line(bias + part.row_tile * rows_per_tile);
    }
    multiply_expert(tiles, shared);
    finish_rows(shared, turns, cols, p.epsilon, [&](u32 turn, float upper, float lower) {
        const Part part(first + turn);
        float* hidden = p.hidden + u64(token) * p.hidden_pitch + part.slot * p.slot_pitch;
        output_of(part).finish(hidden, part.row_tile, quad(), upper, lower);
    });
}
