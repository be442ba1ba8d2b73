// Copies each pair's rounded activations from the step's panels into those of its expert's tile.
// The grid is `[tiles][column tiles]`.
#include <experts/groups.cuh>

struct Gather {
    const GroupTile* tiles;
    const uint4* panels;  // [token tiles][column tiles][32 planes][step_tile_tokens], from `panels.cu`
    const float* scales;  // [tokens]
    uint4* tile_panels;   // [tiles][column tiles][32 planes][tile_tokens]
    float* tile_scales;   // [tiles][tile_tokens]
};

constexpr u32 PLANES = TILE_COLUMNS / 8;

KERNEL(gather, Gather) {
    start_next_kernel();
    wait_for_inputs();
    const u32 step_tile_tokens = CONSTANT(step_tile_tokens), tile_tokens = CONSTANT(tile_tokens);
    const GroupTile tile = p.tiles[blockIdx.x];
    const u32 place = REMAINDER(threadIdx.x, tile_tokens);
    if (place >= tile.count) return;

    const u32 token = DIVIDED(tile.pairs[place], used);
    if (blockIdx.y == 0 && threadIdx.x == place) p.tile_scales[blockIdx.x * tile_tokens + place] = p.scales[token];
    const uint4* from = p.panels +
                        u64(DIVIDED(token, step_tile_tokens) * gridDim.y + blockIdx.y) * PLANES * step_tile_tokens +
                        REMAINDER(token, step_tile_tokens);
    uint4* to = p.tile_panels + u64(blockIdx.x * gridDim.y + blockIdx.y) * PLANES * tile_tokens + place;
    // The block has four threads for each place.
    constexpr u32 OWN_PLANES = PLANES / 4;
    const u32 first_plane = DIVIDED(threadIdx.x, tile_tokens) * OWN_PLANES;
    uint4 pieces[OWN_PLANES];
    UNROLL for (u32 i = 0; i < OWN_PLANES; i++) pieces[i] = from[(first_plane + i) * step_tile_tokens];
    UNROLL for (u32 i = 0; i < OWN_PLANES; i++) to[(first_plane + i) * tile_tokens] = pieces[i];
}
