// Normalises activations, and rounds them into the panels that `matmul` copies. A block takes a
// token, which gets one scale.
#include <experts/groups.cuh>
#include <weights/product.cuh>

struct Panels {
    const float* input;      // [tokens][cols]
    const float* norm;       // [cols], or null
    uint4* panels;           // [token tiles][column tiles][32 planes][tile_tokens]
    float* scales;           // [tokens]
    const GroupTile* tiles;  // where tokens are sorted by expert: how many each token tile has. Or null.
    u32 cols, tile_tokens;
    float epsilon;
    u32 padding;
};

KERNEL(panels, Panels) {
    start_next_kernel();
    wait_for_inputs();
    const u32 token = blockIdx.x, padded = divide_up(p.cols, TILE_COLUMNS) * TILE_COLUMNS;
    if (p.tiles && token % p.tile_tokens >= p.tiles[token / p.tile_tokens].count) return;
    const float* row = p.input + u64(token) * p.cols;
    // The values of one column of each lane of a quad: plane `column % 256 / 2` of its tile.
    const auto gather = [&](u32 plane, float (&values)[8]) {
        float squares = 0.0f;
        UNROLL for (u32 c = 0; c < 4; c++) {
            const u32 column = plane / 32 * TILE_COLUMNS + 64 * c + 2 * (plane % 32);
            const auto two = [&](const float* from) {
                if (!CONSTANT(has_ragged_rows)) return column < p.cols ? load<float2>(from + column) : float2{};
                return float2{column < p.cols ? from[column] : 0.0f, column + 1 < p.cols ? from[column + 1] : 0.0f};
            };
            const float2 input = two(row), weights = p.norm ? two(p.norm) : float2{1.0f, 1.0f};
            squares += input.x * input.x + input.y * input.y;
            values[2 * c] = input.x * weights.x, values[2 * c + 1] = input.y * weights.y;
        }
        return squares;
    };

    float squares = 0.0f, largest = 0.0f, values[8];
    for (u32 plane = threadIdx.x; plane < padded / 8; plane += blockDim.x) {
        squares += gather(plane, values);
        UNROLL for (float value : values) largest = fmaxf(largest, fabsf(value));
    }
    float* shared = (float*)shared_memory();
    const float factor = peak_factor(block_max(largest, shared));
    const float norm_scale = p.norm ? rsqrtf(block_sum(squares, shared + WARP) / p.cols + p.epsilon) : 1.0f;
    if (threadIdx.x == 0) p.scales[token] = norm_scale / factor;

    uint4* panels = p.panels + u64(token / p.tile_tokens) * (padded / 8) * p.tile_tokens + token % p.tile_tokens;
    for (u32 plane = threadIdx.x; plane < padded / 8; plane += blockDim.x) {
        gather(plane, values);
        u32 pairs[4];
        UNROLL for (u32 c = 0; c < 4; c++) pairs[c] =
            small_f16_pair(values[2 * c] * factor, values[2 * c + 1] * factor);
        panels[u64(plane) * p.tile_tokens] = pack(pairs);
    }
}
