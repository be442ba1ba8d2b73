// A few tokens' router logits, from f32 tiles. A router has too few row tiles for the matvec to spread
// over the card, and this small block can fetch its weights while the last kernel runs.
//
// The grid is `[8 for each row tile of the router, then 1 for any shared expert's][tokens]`. A block
// takes rows `g` and `g + 8` of one row tile, and a thread some pairs of columns.
#include <weights/tile.cuh>

struct Logits {
    const u8* tiles[2];  // the router's, and the shared expert's
    float* logits[2];    // [tokens][experts] and [tokens]
    const float* bias;   // [experts], or null
    const float* input;  // [tokens][cols], where `cols` is even
    const float* norm;   // [cols]
    float epsilon;
    u32 padding;
};

// For a column tile there are 128 threads: `[slab][16-byte piece][c]`.
constexpr u32 TILE_THREADS = 128;
constexpr u32 TILE_BYTES = 4 * TILE_ROWS * TILE_COLUMNS;
constexpr u32 MOST_TURNS = 8;

KERNEL(logits, Logits) {
    const u32 experts = CONSTANT(experts), cols = CONSTANT(cols), turns = CONSTANT(turns), token = blockIdx.y;
    const bool is_shared = blockIdx.x == 8 * divide_up(experts, TILE_ROWS);
    const u32 row_tile = is_shared ? 0 : blockIdx.x / 8, g = blockIdx.x % 8;
    const u32 piece = threadIdx.x % TILE_THREADS / 4, tiles_at_once = blockDim.x / TILE_THREADS;
    const u8* tiles = p.tiles[is_shared] + u64(row_tile) * divide_up(cols, TILE_COLUMNS) * TILE_BYTES;
    const auto column_of = [&](u32 turn) {
        return (turn * tiles_at_once + threadIdx.x / TILE_THREADS) * TILE_COLUMNS + 64 * in_quad() + 2 * piece;
    };

    // Two columns of the upper row and then of the lower, times the norm's weights.
    float4 weights[MOST_TURNS];
    UNROLL for (u32 turn = 0; turn < MOST_TURNS; turn++) {
        if (turn >= turns) continue;
        const u32 column = min(column_of(turn), cols - 2);
        const uint4 stored =
            stream_16(tiles + column / TILE_COLUMNS * TILE_BYTES + 512 * piece + 64 * g + 16 * in_quad());
        const float2 norm = load<float2>(p.norm + column);
        weights[turn] = {__uint_as_float(stored.x) * norm.x, __uint_as_float(stored.y) * norm.y,
                         __uint_as_float(stored.z) * norm.x, __uint_as_float(stored.w) * norm.y};
    }
    const u32 row = row_tile * TILE_ROWS + g + 8 * threadIdx.x, rows = is_shared ? 1 : experts;
    const bool has_row = threadIdx.x < 2 && row < rows;
    const float bias = has_row && !is_shared && p.bias ? p.bias[row] : 0.0f;
    wait_for_inputs();
    start_next_kernel();

    // The two rows' sums, the input's squares, and nothing.
    float sums[4] = {};
    UNROLL for (u32 turn = 0; turn < MOST_TURNS; turn++) {
        if (turn >= turns) continue;
        const float2 x = column_of(turn) < cols ? load<float2>(p.input + token * cols + column_of(turn)) : float2{};
        sums[0] += weights[turn].x * x.x + weights[turn].y * x.y;
        sums[1] += weights[turn].z * x.x + weights[turn].w * x.y;
        sums[2] += x.x * x.x + x.y * x.y;
    }
    // Lane `c` of each quad gathers `sums[c]`: over its warp, and then over the block.
    float* shared = (float*)shared_memory();
    const float own = warp_sum<4>(gather_sums<4>(sums));
    if (lane() < 4) shared[4 * warp() + lane()] = own;
    __syncthreads();
    if (uniform_warp() != 0) return;
    float total = 0.0f;
    ROLLED for (u32 other = quad(); other < warps(); other += 8) total += shared[4 * other + in_quad()];
    total = warp_sum<4>(total);
    const float scale = rsqrtf(__shfl_sync(ALL_LANES, total, 2) * __fdividef(1.0f, cols) + p.epsilon);
    if (has_row) p.logits[is_shared][token * rows + row] = total * scale + bias;
}
