// How a gate and up product writes the panels of the down product, in place of f32 that `panels.cu` would round.
//
// A token's scale must then be known before its hidden values are. No sum exceeds the length of the input times
// that of the matrix's longest row, and no gate lets more than its sum through. `panels.cu` takes the scale from
// that bound. f16 keeps all its bits for values as small as 2^-29 of it.
#pragma once
#include <weights/matmul.cuh>

// A plane has two columns from each quarter of a column tile, and a warp makes 8 neighbouring columns. So four
// neighbouring warps take row tiles a quarter apart, and together have four whole planes.
DEVICE u32 hidden_row_tile(u32 worker) { return worker / 32 * 32 + worker % 4 * 8 + worker % 32 / 4; }

// The block writes as many planes as it has warps. `planes` is the first one of its token tile, and `value(i)`
// is scaled: that of the lane's row `g`, for its token `i`.
template <class Value> DEVICE void write_hidden_planes(uint4* planes, u32 worker, u32 plane_count, Value value) {
    // f16 pairs `[warps][8 columns][PITCH]`, each of two tokens, where the ring was.
    constexpr u32 PITCH = TOKENS / 2 + 4;
    u32* staged = (u32*)shared_memory();
    __syncthreads();
    UNROLL for (u32 i = 0; i < OWN_TOKENS; i += 2) staged[(8 * warp() + quad()) * PITCH + own_token(i) / 2] =
        activation_pair(value(i), value(i + 1));
    __syncthreads();
    if (worker >= plane_count) return;

    const u16* columns = (const u16*)(staged + (warp() / 4 * 32 + warp() % 4 * 2) * PITCH);
    UNROLL for (u32 first = 0; first < TOKENS; first += WARP) {
        if (!is_among(first, TOKENS)) continue;
        const u32 token = first + lane();
        u32 pairs[4];
        UNROLL for (u32 quarter = 0; quarter < 4; quarter++) {
            const u16* own = columns + 8 * quarter * 2 * PITCH + token;
            pairs[quarter] = own[0] | u32(own[2 * PITCH]) << 16;
        }
        planes[worker * TOKENS + token] = pack(pairs);
    }
}
