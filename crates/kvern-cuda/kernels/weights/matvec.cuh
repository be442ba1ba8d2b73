// What the kernels share whose blocks have one token. Every block rounds the activations for itself, so
// no kernel has to come between two products.
#pragma once
#include <weights/matvec_ring.cuh>
#include <weights/matvec_tile.cuh>
#include <weights/rounding.cuh>

struct Shared {
    uint4* zeros;                 // [16], for the experts
    ActivationTile* activations;  // [column tiles]
    float* sums;                  // [turns][classes][16 rows]

    DEVICE Shared() {
        zeros = (uint4*)(shared_memory() + CONSTANT(ring_bytes));
        activations = (ActivationTile*)(zeros + 16);
        sums = (float*)(activations + column_tiles());
    }

    DEVICE void fill_zeros() const {
        if (threadIdx.x < 16) zeros[threadIdx.x] = {};
    }

    // The block clears its sums.
    DEVICE void clear(u32 turns) const {
        ROLLED for (u32 i = threadIdx.x; i < turns * classes() * TILE_ROWS / 4; i += WARP * block_warps())
            store(sums + 4 * i, float4{});
    }

    DEVICE float& sum(u32 turn, u32 own_class, u32 row) const {
        return sums[(turn * classes() + own_class) * TILE_ROWS + row];
    }

    // A warp finds the factor of any norm over `cols`.
    DEVICE float norm_factor(u32 cols, float epsilon) const {
        return norm_scale(cols, epsilon, [&](u32 tile) { return activations[tile].squares; });
    }

    // A warp adds a tile's products to the sums, as `matvec_few.cu` does for each of its tokens.
    DEVICE void add_tile(const WeightFormat& format, const u8* tile, u32 turn, u32 column_tile) const {
        const ActivationTile& token = activations[column_tile];
        const Operand operands[1] = {Operand::of(token)};
        float own[1][4];
        multiply_tile(format, tile, operands, own);
        // Every column has the same sums.
        if (in_quad() >= 2) return;
        float& held = sum(turn, class_of(column_tile), 8 * in_quad() + quad());
        held = fmaf(token.scale, in_quad() ? own[0][2] : own[0][0], held);
    }
};

// Where the activations for a column tile are: from column `first` of a row of `cols`.
struct Columns {
    const float* row;
    u32 first, cols;
    float weight = 1.0f;  // a factor on their products
};

// The block rounds the `columns_of(column tile)`, times the weights of any norm. `meanwhile` runs once
// in every warp, as soon as its first loads are under way.
template <class ColumnsOf, class Meanwhile>
DEVICE void round_activations(const Shared& shared, const float* norm, ColumnsOf columns_of, Meanwhile meanwhile) {
    constexpr u32 AT_ONCE = 4;
    const u32 count = column_tiles(), at_once = CONSTANT(rounded_at_once);
    ROLLED for (u32 first = warp(); first == warp() || first < count; first += at_once * block_warps()) {
        float values[AT_ONCE][8], weights[AT_ONCE][8], tile_weights[AT_ONCE];
        UNROLL for (u32 turn = 0; turn < AT_ONCE; turn++) {
            if (turn >= at_once) continue;
            const Columns columns = columns_of(min(first + turn * block_warps(), count - 1));
            tile_weights[turn] = columns.weight;
            load_eight(columns.row, columns.first + own_column(), columns.cols, values[turn]);
            if (CONSTANT(has_norm)) load_eight(norm, columns.first + own_column(), columns.cols, weights[turn]);
        }
        if (first == warp()) meanwhile();
        UNROLL for (u32 turn = 0; turn < AT_ONCE; turn++) {
            if (turn >= at_once) continue;
            const Rounded own(values[turn], weights[turn]);
            const u32 column_tile = first + turn * block_warps();
            if (column_tile >= count) continue;
            ActivationTile& tile = shared.activations[column_tile];
            tile.pairs[quad()][in_quad()] = own.pairs;
            if (quad() % 2 == 0) tile.slab_sums[in_quad()][quad() / 2] = own.slab_sum;
            if (lane() == 0) tile.scale = tile_weights[turn] * own.scale, tile.squares = own.squares;
        }
    }
}
