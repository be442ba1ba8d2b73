// Products for up to 8 tokens: see `matvec.cuh`. A block takes row tiles of one matrix, and starts to
// copy them before the last kernel has ended.
#include <weights/matvec.cuh>

struct Matvec {
    Product product;
    const float* input;  // [tokens][cols]
    const float* norm;   // [cols]
    float epsilon;
    u32 early_tiles;  // that a warp copies before it has asked for its activations
};

KERNEL(matvec, Matvec) {
    const Target& target = p.product.target_of(blockIdx.x);
    const Shared shared(CONSTANT(is_one_token) ? 1 : p.product.tokens);
    const u32 cols = CONSTANT(cols);
    // Row tiles are dealt out in turn, so that all blocks together read from front to back.
    const u32 block = blockIdx.x - target.first_block, turns = divide_up(target.row_tiles - block, target.blocks);
    const u8* start = target.tiles;
    const u32 blocks = target.blocks, is_second_format = target.is_second_format;
    const auto tiles = own_tiles(turns, [=](u32 turn, u32 column_tile) {
        const u32 index = (turn * blocks + block) * column_tiles() + column_tile;
        return Tile{start + u64(index) * Tile::tile_bytes(is_second_format), is_second_format != 0};
    });
    tiles.start_copies(0, p.early_tiles);
    p.product.grids.fill();
    if (CONSTANT(has_norm) && 32 * threadIdx.x < cols) prefetch_line(p.norm + 32 * threadIdx.x);
    shared.clear(turns);
    wait_for_inputs();
    start_next_kernel();

    const auto columns_of = [&](u32 token, u32 column_tile) {
        return Columns{p.input + token * cols, column_tile * TILE_COLUMNS, cols};
    };
    round_activations(shared, p.norm, columns_of, [&] { tiles.start_copies(p.early_tiles, Ring::DEPTH); });
    __syncthreads();
    tiles.multiply(shared);
    finish_rows(shared, turns, cols, p.epsilon, [&](u32 turn, u32 token, float upper, float lower) {
        target.output.finish(target.values + u64(token) * target.output.rows, turn * blocks + block, quad(), upper,
                             lower);
    });
}
