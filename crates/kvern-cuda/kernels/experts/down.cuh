// What the kernels for a few tokens' down products share. Experts' matrices lie side by side, as the column tiles
// of one *wide* matrix, with the shared expert's last. See `up.cuh` for the order of the sums.
#pragma once
#include <experts/router.cuh>
#include <experts/stack.cuh>
#include <weights/matvec_ring.cuh>
#include <weights/rounding.cuh>

// Where one of the wide matrix's column tiles comes from.
struct WidePart {
    u32 index;  // of the expert, in that matrix
    u32 column_tile;
    bool is_shared;

    // For a matrix of so many routed experts.
    DEVICE WidePart(u32 wide_tile, u32 routed) {
        index = min(DIVIDED(wide_tile, routed_tiles), routed);
        column_tile = wide_tile - index * CONSTANT(routed_tiles);
        is_shared = CONSTANT(has_shared) && index == routed;
    }

    DEVICE u32 cols() const { return is_shared ? CONSTANT(shared_cols) : CONSTANT(routed_cols); }
};

struct Down {
    Router router;
    Stack stacks[2];  // the routed experts' in the first format, and the shared one's in the second
    Grids grids;
    const float* hidden;  // as in `Up`
    float* stream;        // [tokens][rows]
    u32 hidden_pitch, slot_pitch;

    DEVICE const float* hidden_of(u32 token, u32 slot) const {
        return hidden + u64(token) * hidden_pitch + slot * slot_pitch;
    }

    // `expert` is ignored for the shared one.
    DEVICE Tile tile(const WidePart& part, u32 expert, u32 row_tile) const {
        const u32 index =
            row_tile * (part.is_shared ? CONSTANT(shared_tiles) : CONSTANT(routed_tiles)) + part.column_tile;
        const u8* start = part.is_shared ? stacks[1].tiles : stacks[0].tiles_of(expert);
        return {start + u64(index) * Tile::tile_bytes(part.is_shared), part.is_shared};
    }

    // What a token's sum for a row starts from.
    DEVICE float bias(const Choice* choices, u32 row) const {
        if (!CONSTANT(has_bias)) return 0.0f;
        const Stack& routed = stacks[0];
        row = min(row, routed.output.rows - 1);
        float sum = 0.0f;
        UNROLL_4 for (u32 slot = 0; slot < used(); slot++) sum =
            fmaf(choices[slot].weight, routed.output_of(choices[slot].expert).biases[0][row], sum);
        return sum;
    }

    // Half a warp has a token's sums for a row tile, a row in each lane.
    DEVICE void finish(u32 token, u32 row_tile, float sum, bool is_wanted) const {
        const Output output = {{}, stacks[0].output.rows};
        const float lower = from_lane_xor(sum, 8);
        if (is_wanted && lane() % TILE_ROWS < 8)
            output.finish(stream + u64(token) * output.rows, row_tile, lane() % 8, sum, lower);
    }
};
