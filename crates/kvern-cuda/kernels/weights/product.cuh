// What the two product kernels share: their matrices, and what becomes of the sums.
#pragma once
#include <activation.cuh>
#include <weights/tile.cuh>

// Activations are scaled to reach this, so that large and small ones alike fit f16.
constexpr float ACTIVATION_PEAK = 1024.0f;
constexpr u32 MAX_TARGETS = 4;

struct Target {
    const u8* tiles;
    const float* bias;  // [rows], or null
    float* output;      // [tokens][rows]
    u32 rows, row_tiles;
    u32 first_block, blocks;
    u32 is_second_format;
    u32 padding;
};

enum Finish : u32 {
    STORE,
    ADD,
    // A tile is 8 rows of a gate matrix above the same 8 of an up matrix.
    GATE_PAIRS,
    // The output holds the gate's sums, from a matrix of another type.
    GATE_HELD,
};

struct Product {
    Target targets[MAX_TARGETS];
    u32 tokens, cols;

    DEVICE const Target& target_of(u32 block) const {
        u32 index = 0;
        UNROLL for (u32 next = 1; next < MAX_TARGETS; next++) index += block >= targets[next].first_block;
        return targets[index];
    }

    // Takes one token's sums for rows `row` and `row + 8` of a row tile.
    DEVICE void finish(const Target& target, u32 row_tile, u32 row, u32 token, float upper, float lower) const {
        const u32 mode = CONSTANT(finish), gate = CONSTANT(activation);
        float* output = target.output + u64(token) * target.rows;
        if (mode == GATE_PAIRS) {
            if (8 * row_tile + row < target.rows) output[8 * row_tile + row] = activate(gate, upper) * lower;
            return;
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 index = TILE_ROWS * row_tile + 8 * half + row;
            if (index >= target.rows) continue;
            const float sum = (half ? lower : upper) + (CONSTANT(has_bias) && target.bias ? target.bias[index] : 0.0f);
            // One thread adds to each value. The atomic only spares it the wait for a load.
            if (mode == ADD) atomicAdd(output + index, sum);
            else output[index] = mode == GATE_HELD ? activate(gate, output[index]) * sum : sum;
        }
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
