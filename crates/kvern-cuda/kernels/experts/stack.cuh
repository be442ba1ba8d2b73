// One matrix of each expert, as tiles.
#pragma once
#include <weights/product.cuh>

struct Stack {
    const u8* tiles;  // [experts][row tiles][column tiles], or with `has_places` [resident] and the same
    u64 expert_bytes;
    // Where experts lie in RAM, each has a place, and `tiles` has those of the first `resident` places.
    // The others' are streamed to `absent`. When the CPU computes them instead, `absent_bytes` is 0, and
    // `absent` is any expert, whose result gets a weight of 0.
    const u32* places;  // [experts]
    const u8* absent;
    u64 absent_bytes;
    Output output;  // whose biases are [experts][rows]
    u32 row_tiles, resident;

    DEVICE const u8* tiles_of(u32 expert) const {
        if (!CONSTANT(has_places)) return tiles + expert * expert_bytes;
        const u32 place = places[expert];
        return place < resident ? tiles + place * expert_bytes : absent + (place - resident) * absent_bytes;
    }

    DEVICE Output output_of(u32 expert) const {
        const auto own = [&](const float* bias) { return bias ? bias + u64(expert) * output.rows : nullptr; };
        return {{own(output.biases[0]), own(output.biases[1])}, output.rows, output.limit};
    }
};
