// One matrix of each expert, as tiles.
#pragma once
#include <weights/product.cuh>

struct Stack {
    const u8* tiles;  // [experts][row tiles][column tiles]
    u64 expert_bytes;
    Output output;  // whose biases are [experts][rows]
    u32 row_tiles, padding;

    DEVICE const u8* tiles_of(u32 expert) const { return tiles + expert * expert_bytes; }

    DEVICE Output output_of(u32 expert) const {
        const auto own = [&](const float* bias) { return bias ? bias + u64(expert) * output.rows : nullptr; };
        return {{own(output.biases[0]), own(output.biases[1])}, output.rows, output.limit};
    }
};
