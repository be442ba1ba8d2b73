// The gate and up products of several tokens: see `up.cuh`. The tall matrix has each expert
// once, however many tokens chose it.
//
// The grid is `[multiprocessors]`. A warp takes a row tile at a time.
#include <experts/takers.cuh>
#include <experts/up.cuh>

struct ExpertsUpFew {
    Up up;
    const RoundedGroup* rounded;
    u32 tokens;
    float epsilon;
};

KERNEL(experts_up_few, ExpertsUpFew) {
    const Ring ring = {uniform_warp()};
    Chosen& chosen = Chosen::of_block();
    float* norm_factors = (float*)(shared_memory() + CONSTANT(choices_offset));   // [tokens]
    float* sums = (float*)chosen.end() + ring.own_warp * FEW_TOKENS * TILE_ROWS;  // this warp's: [tokens][rows]
    Takers takers = {p.rounded, p.tokens};
    ring.prepare();
    p.up.grids.fill();
    chosen.clear();
    __syncthreads();
    wait_for_inputs();
    start_next_kernel();

    // The first warps choose, so the last take the norms.
    ROLLED for (u32 token = block_warps() - 1 - ring.own_warp; token < p.tokens; token += block_warps()) {
        const auto squares_of = [&](u32 tile) { return takers.group(token, tile).squares[token % 8]; };
        const float factor = norm_scale(CONSTANT(cols), p.epsilon, squares_of);
        if (lane() == 0) norm_factors[token] = factor;
    }
    chosen.fill(p.up.router, p.tokens);
    const u32 routed = chosen.count, tall_tiles = p.up.tall_tiles(routed);
    const auto tall_tile_of = [&](u32 turn) { return (turn * block_warps() + ring.own_warp) * gridDim.x + blockIdx.x; };
    const auto start_copy = [&](u32 count) {
        const u32 tall_tile = tall_tile_of(DIVIDED(count, column_tiles));
        const TallPart part(min(tall_tile, tall_tiles - 1), routed);
        ring.start_copy(count, p.up.tile(part, chosen.listed(), REMAINDER(count, column_tiles)),
                        tall_tile < tall_tiles);
    };
    ROLLED for (u32 count = 0; count < Ring::DEPTH; count++) start_copy(count);

    ROLLED for (u32 turn = 0, count = 0; tall_tile_of(turn) < tall_tiles; turn++) {
        const TallPart part(tall_tile_of(turn), routed);
        takers.find(chosen, part.index, part.is_shared);
        ROLLED for (u32 column_tile = 0; column_tile < column_tiles(); column_tile++, count++) {
            const auto add = [&](u32 token, u32, float product) {
                float& sum = sums[TILE_ROWS * token + TileCodes::own_row()];
                sum = (column_tile == 0 ? 0.0f : sum) + product;
            };
            takers.multiply(
                ring, count, part.is_shared, [&](u32) { return column_tile; }, [&] { start_copy(count + Ring::DEPTH); },
                add);
        }
        __syncwarp();
        // Eight lanes end each token.
        const Output output = p.up.output(part, chosen.listed());
        ROLLED for (u32 first = 0; first < p.tokens; first += 4) {
            const u32 token = first + lane() / 8, slot = __shfl_sync(ALL_LANES, takers.lane_slot, token);
            if (slot == NONE) continue;
            const float* own = sums + TILE_ROWS * token + lane() % 8;
            output.finish(p.up.hidden_of(token, slot), part.row_tile, lane() % 8,
                          __fmul_rn(own[0], norm_factors[token]), __fmul_rn(own[8], norm_factors[token]));
        }
    }
}
