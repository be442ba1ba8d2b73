// Normalises activations, and rounds them into the panels that `matmul` copies. Each token gets one scale.
//
// A block takes two neighbouring tokens, one in each half of every warp, because their 16 bytes of a
// plane make one of the memory's sectors.
#include <experts/groups.cuh>
#include <weights/product.cuh>

struct Panels {
    const float* input;      // [tokens][cols]
    const float* norm;       // [cols], or null
    uint4* panels;           // [token tiles][column tiles][32 planes][tile_tokens]
    float* scales;           // [tokens]
    const GroupTile* tiles;  // where tokens are sorted by expert: how many each token tile has. Or null.
    // With `bounds_hidden`, for `hidden_panels.cuh`.
    const float* longest_rows;  // [gate, up]
    float* hidden_scales;       // [tokens]
    u32 tokens, tile_tokens;
    float epsilon;
    u32 padding;
};

constexpr u32 HALF_WARP = WARP / 2;
// The first few of a thread's planes, which are usually all, stay in its registers.
constexpr u32 HELD = 8;
// What the bound on a token's hidden values is scaled to. That leaves room for rounding errors.
constexpr float HIDDEN_PEAK = 32768.0f;

// The values of one column of each lane of a quad: plane `column % 256 / 2` of its tile.
struct Plane {
    float values[8];

    DEVICE void load_from(const float* row, u32 plane) {
        const u32 cols = CONSTANT(cols);
        UNROLL for (u32 c = 0; c < 4; c++) {
            const u32 column = plane / 32 * TILE_COLUMNS + 64 * c + 2 * (plane % 32);
            float2 two = {};
            if (cols % 2 != 0) two = {column < cols ? row[column] : 0.0f, column + 1 < cols ? row[column + 1] : 0.0f};
            else if (cols % TILE_COLUMNS == 0 || column < cols) two = load<float2>(row + column);
            values[2 * c] = two.x, values[2 * c + 1] = two.y;
        }
    }

    // Multiplies them by the weights of any norm. Returns the sum of their squares as they were.
    DEVICE float weigh(const float* norm, u32 plane) {
        if (!CONSTANT(has_norm)) return 0.0f;
        Plane weights;
        weights.load_from(norm, plane);
        float squares = 0.0f;
        UNROLL for (u32 i = 0; i < 8; i++) squares += values[i] * values[i], values[i] *= weights.values[i];
        return squares;
    }

    DEVICE uint4 rounded(float factor) const {
        u32 pairs[4];
        UNROLL for (u32 c = 0; c < 4; c++) pairs[c] =
            activation_pair(values[2 * c] * factor, values[2 * c + 1] * factor);
        return pack(pairs);
    }
};

KERNEL(panels, Panels) {
    start_next_kernel();
    wait_for_inputs();
    const u32 first_token = 2 * blockIdx.x, tile = first_token / p.tile_tokens;
    const u32 end = p.tiles ? tile * p.tile_tokens + p.tiles[tile].count : p.tokens;
    if (first_token >= end) return;
    const u32 half = lane() / HALF_WARP, token = first_token + half;
    const float* row = p.input + u64(min(token, end - 1)) * CONSTANT(cols);
    const u32 planes = divide_up(CONSTANT(cols), TILE_COLUMNS) * TILE_COLUMNS / 8;
    const u32 threads = HALF_WARP * CONSTANT(warps), own = HALF_WARP * warp() + lane() % HALF_WARP;
    Plane held[HELD];
    const auto for_each_held = [&](auto visit) {
        UNROLL for (u32 n = 0; n < HELD; n++) {
            if ((n + 1) * threads <= planes || (n * threads < planes && n * threads + own < planes))
                visit(held[n], n * threads + own);
        }
    };
    const auto for_each_other = [&](auto visit) {
        ROLLED for (u32 index = HELD * threads + own; HELD * threads < planes && index < planes; index += threads) {
            Plane plane;
            plane.load_from(row, index);
            visit(plane, index);
        }
    };

    float squares = 0.0f, weighed_squares = 0.0f, largest = 0.0f;
    const auto measure = [&](Plane& plane, u32 index) {
        squares += plane.weigh(p.norm, index);
        UNROLL for (float value : plane.values) {
            largest = fmaxf(largest, fabsf(value));
            if (CONSTANT(bounds_hidden)) weighed_squares += value * value;
        }
    };
    for_each_held([&](Plane& plane, u32 index) { plane.load_from(row, index); });
    for_each_held(measure);
    for_each_other(measure);

    float4* shares = (float4*)shared_memory();  // [warps][halves]
    const float4 share = {warp_sum<1, HALF_WARP>(squares), warp_max<1, HALF_WARP>(largest),
                          CONSTANT(bounds_hidden) ? warp_sum<1, HALF_WARP>(weighed_squares) : 0.0f};
    if (lane() % HALF_WARP == 0) shares[2 * warp() + half] = share;
    __syncthreads();
    squares = weighed_squares = 0.0f;
    UNROLL_8 for (u32 other = 0; other < CONSTANT(warps); other++) {
        const float4 found = shares[2 * other + half];
        squares += found.x, largest = fmaxf(largest, found.y), weighed_squares += found.z;
    }
    if (token >= end) return;
    const float factor = peak_factor(largest);
    const float norm_scale = CONSTANT(has_norm) ? rsqrtf(squares / CONSTANT(cols) + p.epsilon) : 1.0f;
    if (own == 0) p.scales[token] = norm_scale / factor;
    if (own == 0 && CONSTANT(bounds_hidden)) {
        const float bound = weighed_squares * norm_scale * norm_scale * p.longest_rows[0] * p.longest_rows[1];
        p.hidden_scales[token] = fmaxf(bound, 1e-30f) / HIDDEN_PEAK;
    }

    uint4* panels = p.panels + u64(tile) * planes * p.tile_tokens + (token - tile * p.tile_tokens);
    const auto write = [&](const Plane& plane, u32 index) {
        panels[u64(index) * p.tile_tokens] = plane.rounded(factor);
    };
    for_each_held(write);
    for_each_other([&](Plane& plane, u32 index) { plane.weigh(p.norm, index), write(plane, index); });
}
