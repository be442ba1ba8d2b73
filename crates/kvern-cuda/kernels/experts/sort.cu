// Chooses many tokens' experts, and sorts the pairs by expert: see `groups.cuh`. A warp takes a token,
// and the last block to finish makes the tiles.
#include <experts/groups.cuh>
#include <experts/router.cuh>

struct Sort {
    Router router;
    float* weights;  // [tokens][slots]
    u32* pairs;      // [experts][tokens]
    GroupTile* tiles;
    u32* counters;  // each expert's pairs, and then the finished blocks
    u32 tokens, tile_tokens, tile_count, padding;
};

// The block has a thread for each expert that there can be.
DEVICE void make_tiles(const Sort& p) {
    const u32 expert = threadIdx.x;
    const u32 count = expert < experts() ? __ldcg(p.counters + expert) : 0;
    if (expert < experts()) p.counters[expert] = 0;

    // The tiles up to this expert's last: first within its warp, and then over the warps before.
    const u32 own_tiles = divide_up(count, p.tile_tokens);
    u32 end = own_tiles;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 earlier = __shfl_sync(ALL_LANES, end, (lane() - distance) % WARP);
        if (lane() >= distance) end += earlier;
    }
    u32* warp_tiles = (u32*)shared_memory();
    if (lane() + 1 == WARP) warp_tiles[warp()] = end;
    __syncthreads();
    u32 all_tiles = 0;
    ROLLED for (u32 other = 0; other < warps(); other++) {
        if (other < warp()) end += warp_tiles[other];
        all_tiles += warp_tiles[other];
    }

    ROLLED for (u32 tile = 0; tile < own_tiles; tile++) {
        const u32 first = tile * p.tile_tokens;
        p.tiles[end - own_tiles + tile] = {expert, min(p.tile_tokens, count - first),
                                           p.pairs + expert * p.tokens + first};
    }
    ROLLED for (u32 tile = all_tiles + threadIdx.x; tile < p.tile_count; tile += blockDim.x) p.tiles[tile] = {};
}

KERNEL(sort, Sort) {
    start_next_kernel();
    wait_for_inputs();
    const u32 token = blockIdx.x * warps() + uniform_warp();
    if (token < p.tokens) {
        const Choice choice = p.router.choose(token, used());
        if (lane() < slots()) p.weights[token * slots() + lane()] = choice.weight;
        if (lane() < used()) {
            const u32 place = atomicAdd(p.counters + choice.expert, 1u);
            p.pairs[choice.expert * p.tokens + place] = token * used() + lane();
        }
    }
    if (is_last_block(p.counters + experts(), gridDim.x)) make_tiles(p);
}
