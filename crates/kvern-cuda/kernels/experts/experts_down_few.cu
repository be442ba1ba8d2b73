// The down products of several tokens: see `down.cuh`. The wide matrix has each expert once,
// however many tokens chose it.
//
// The grid is `[row tiles]`, and warps take the tiles in turn. Each token's product with a tile is kept where
// its own wide matrix has that tile, and added up at the end.
#include <experts/down.cuh>
#include <experts/takers.cuh>

struct ExpertsDownFew {
    Down down;
    const RoundedGroup* rounded;
    u32 tokens, padding;
};

KERNEL(experts_down_few, ExpertsDownFew) {
    const Ring ring = {uniform_warp()};
    const u32 row_tile = blockIdx.x;
    Chosen& chosen = Chosen::of_block();
    // `[tokens][the column tiles of a token's own wide matrix][rows]`
    const auto products = [&](u32 token, u32 tile) {
        return (float*)chosen.end() + (token * column_tiles() + tile) * TILE_ROWS;
    };
    ring.prepare();
    p.down.grids.fill();
    chosen.clear();
    __syncthreads();
    // The gate and up products had waited for the logits before they let `round_hidden` start, and so this kernel.
    chosen.fill(p.down.router, p.tokens);

    const u32 routed = chosen.count, wide_tiles = routed * CONSTANT(routed_tiles) + CONSTANT(shared_tiles);
    const auto wide_tile_of = [&](u32 count) { return count * block_warps() + ring.own_warp; };
    const auto start_copy = [&](u32 count) {
        const WidePart part(min(wide_tile_of(count), wide_tiles - 1), routed);
        const u32 expert = part.is_shared ? 0 : chosen.listed()[part.index];
        ring.start_copy(count, p.down.tile(part, expert, row_tile), wide_tile_of(count) < wide_tiles);
    };
    ROLLED for (u32 count = 0; count < Ring::DEPTH; count++) start_copy(count);
    // Half a warp ends each token.
    const auto token_of = [&](u32 pair) { return min(2 * pair + lane() / TILE_ROWS, p.tokens - 1); };
    const auto bias_of = [&](u32 pair) {
        return p.down.bias(chosen.choices[token_of(pair)], row_tile * TILE_ROWS + lane() % TILE_ROWS);
    };
    const float first_bias = 2 * ring.own_warp < p.tokens ? bias_of(ring.own_warp) : 0.0f;
    wait_for_inputs();
    start_next_kernel();

    Takers takers = {p.rounded, p.tokens};
    ROLLED for (u32 count = 0; wide_tile_of(count) < wide_tiles; count++) {
        const WidePart part(wide_tile_of(count), routed);
        const auto own_tile = [&](u32 slot) { return slot * CONSTANT(routed_tiles) + part.column_tile; };
        const auto keep = [&](u32 token, u32 tile, float product) {
            products(token, tile)[TileCodes::own_row()] = product;
        };
        takers.find(chosen, part.index, part.is_shared);
        takers.multiply(ring, count, part.is_shared, own_tile, [&] { start_copy(count + Ring::DEPTH); }, keep);
    }
    __syncthreads();
    ROLLED for (u32 pair = ring.own_warp; 2 * pair < p.tokens; pair += block_warps()) {
        const float bias = pair == ring.own_warp ? first_bias : bias_of(pair);
        const float sum = add_in_order(bias, products(token_of(pair), 0) + lane() % TILE_ROWS);
        p.down.finish(token_of(pair), row_tile, sum, 2 * pair + lane() / TILE_ROWS < p.tokens);
    }
}
