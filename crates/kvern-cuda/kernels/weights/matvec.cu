// Products for one token: see `matvec.cuh`. A block takes row tiles of one matrix, and starts to
// copy them before the last kernel has ended.
#include <weights/matvec.cuh>

struct Matvec {
    Product product;
    NextWeights at_start, at_end;
    const float* input;  // [cols]
    const float* norm;   // [cols]
    float epsilon;
    u32 early_tiles;  // that a warp copies before it has asked for its activations
};

KERNEL(matvec, Matvec) {
    const Target& target = p.product.target_of(blockIdx.x);
    const Shared shared;
    const u32 cols = CONSTANT(cols);
    const OwnRows rows(target);
    const auto tiles = own_tiles(rows.turns, rows);
    tiles.start_copies(0, p.early_tiles);
    p.product.grids.fill();
    if (CONSTANT(has_norm) && 32 * threadIdx.x < cols) prefetch_line(p.norm + 32 * threadIdx.x);
    shared.clear(rows.turns);
    p.at_start.prefetch();
    wait_for_inputs();
    start_next_kernel();

    const auto columns_of = [&](u32 column_tile) { return Columns{p.input, column_tile * TILE_COLUMNS, cols}; };
    round_activations(shared, p.norm, columns_of, [&] { tiles.start_copies(p.early_tiles, Ring::DEPTH); });
    __syncthreads();
    tiles.for_each([](u32) {}, [&](const WeightFormat& format, const u8* tile, u32 turn,
                                   u32 column_tile) { shared.add_tile(format, tile, turn, column_tile); });
    p.at_end.prefetch();
    const float scale = shared.norm_factor(cols, p.epsilon);
    __syncthreads();
    // Four threads share each pair of rows, `g` and `g + 8`, and add up their classes.
    ROLLED for (u32 turn = warp(); turn < rows.turns; turn += block_warps()) {
        float upper = 0.0f, lower = 0.0f;
        UNROLL for (u32 first = 0; first < WARP; first += 4) {
            const u32 source = first + in_quad();
            if (first < classes() && source < classes())
                upper += shared.sum(turn, source, quad()), lower += shared.sum(turn, source, 8 + quad());
        }
        upper = __fmul_rn(warp_sum<1, 4>(upper), scale), lower = __fmul_rn(warp_sum<1, 4>(lower), scale);
        if (in_quad() == 0) target.output.finish(target.values, rows.row_tile(turn), quad(), upper, lower);
    }
}
