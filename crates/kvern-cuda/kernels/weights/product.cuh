// What the product kernels share: their matrices, and what becomes of the sums.
#pragma once
#include <activation.cuh>
#include <weights/unpack.cuh>

// Activations are scaled to reach this, so that large and small ones alike fit f16.
constexpr float ACTIVATION_PEAK = 1024.0f;

// Where a matrix's sums go.
struct Output {
    const float* biases[2];  // [rows], or null: the matrix's, and with `GATE_PAIRS` the up matrix's
    u32 rows;
    float limit;  // of a clamped gate

    // Whether all of a row tile's rows exist.
    DEVICE bool is_inside(u32 row_tile) const {
        return (row_tile + 1) * (CONSTANT(finish) == GATE_PAIRS ? TILE_ROWS / 2 : TILE_ROWS) <= rows;
    }

    // Takes one token's sums for rows `row` and `row + 8` of a row tile. `values` is that token's output.
    DEVICE void finish(float* values, u32 row_tile, u32 row, float upper, float lower, bool are_inside = false) const {
        const u32 mode = CONSTANT(finish), gating = CONSTANT(gating);
        const auto bias = [&](u32 which, u32 index) {
            return CONSTANT(has_bias) && biases[which] ? biases[which][index] : 0.0f;
        };
        if (mode == GATE_PAIRS) {
            const u32 index = 8 * row_tile + row;
            if (are_inside || index < rows)
                values[index] = join_gate(gating, limit, upper + bias(0, index), lower + bias(1, index));
            return;
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 index = TILE_ROWS * row_tile + 8 * half + row;
            if (!are_inside && index >= rows) continue;
            const float sum = (half ? lower : upper) + bias(0, index);
            // One thread adds to each value. The atomic only spares it the wait for a load.
            if (mode == ADD) atomicAdd(values + index, sum);
            else values[index] = mode == GATE_HELD ? join_gate(gating, limit, values[index], sum) : sum;
        }
    }
};

// A launch takes matrices of one or two formats.
struct Grids {
    const u8 *first, *second;  // null for a format with no grid

    // After this and a barrier of the block, they can be read.
    DEVICE void fill() const {
        WEIGHT_FORMAT(first).fill_grid(first);
        if (CONSTANT(has_second_format)) WEIGHT_FORMAT(second).fill_grid(second);
    }
};

struct Target {
    const u8* tiles;
    float* values;  // [tokens][rows]
    Output output;
    u32 row_tiles;
    u32 first_worker, workers;  // that take it: a matvec's blocks, or a matmul's warps over all its row blocks
    u32 is_second_format;
};

struct Product {
    Target targets[MAX_TARGETS];
    Grids grids;
    u32 tokens, cols;

    DEVICE const Target& target_of(u32 worker) const {
        u32 index = 0;
        UNROLL for (u32 next = 1; next < MAX_TARGETS; next++) index += worker >= targets[next].first_worker;
        return targets[index];
    }
};

// Eight neighbouring values of a row, and zeros beyond its end.
DEVICE void load_eight(const float* row, u32 column, u32 cols, float (&values)[8]) {
    if (cols % 8 != 0) {
        UNROLL for (u32 i = 0; i < 8; i++) values[i] = column + i < cols ? row[column + i] : 0.0f;
        return;
    }
    UNROLL for (u32 i = 0; i < 8; i += 4) {
        unpack(cols % TILE_COLUMNS == 0 || column < cols ? load<float4>(row + column + i) : float4{}, values + i);
    }
}

// What scales values up to `largest` to `ACTIVATION_PEAK`.
DEVICE float peak_factor(float largest) { return ACTIVATION_PEAK / fmaxf(largest, 1e-30f); }

// Rounds two scaled activations for a panel. Coarse ones keep 8 significant bits, as bf16 does. The tensor cores
// then take less power, which is what limits them in a long prompt.
DEVICE u32 activation_pair(float first, float second) {
    return CONSTANT(is_coarse) ? bf16_to_f16_pair(bf16_pair(first, second)) : small_f16_pair(first, second);
}
