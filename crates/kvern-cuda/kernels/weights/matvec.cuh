// What the kernels share whose blocks have one token. Every block rounds the activations for itself, so
// no kernel has to come between two products.
#pragma once
#include <weights/matvec_ring.cuh>
#include <weights/matvec_tile.cuh>
#include <weights/rounding.cuh>

struct Shared {
    uint4* zeros;                 // [16]
    ActivationTile* activations;  // [column tiles]
    float* sums;                  // [turns][classes][16 rows]

    DEVICE Shared() {
        zeros = (uint4*)(shared_memory() + CONSTANT(ring_bytes));
        activations = (ActivationTile*)(zeros + 16);
        sums = (float*)(activations + column_tiles());
    }

    // The block clears its sums.
    DEVICE void clear(u32 turns) const {
        if (threadIdx.x < 16) zeros[threadIdx.x] = {};
        ROLLED for (u32 i = threadIdx.x; i < turns * classes() * TILE_ROWS / 4; i += WARP * block_warps())
            store(sums + 4 * i, float4{});
    }

    DEVICE float& sum(u32 turn, u32 own_class, u32 row) const {
        return sums[(turn * classes() + own_class) * TILE_ROWS + row];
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

    // The same in fewer instructions, which round otherwise.
    DEVICE void add_codes(const WeightFormat& format, const u8* tile, u32 turn, u32 column_tile) const {
        if (format.scaling == UNSCALED) return add_tile(format, tile, turn, column_tile);
        const float2 own = multiply_codes(format, tile, activations[column_tile], zeros);
        // Even lanes gather row g, and odd ones row g + 8.
        const bool is_odd = lane() % 2;
        const float both = warp_sum<2, 4>((is_odd ? own.y : own.x) + from_lane_xor(is_odd ? own.x : own.y, 1));
        if (in_quad() < 2) sum(turn, class_of(column_tile), 8 * in_quad() + quad()) += both;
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

// The block multiplies its tiles of an expert.
template <class Tiles> DEVICE void multiply_expert(const Tiles& tiles, const Shared& shared) {
    tiles.for_each([](u32) {}, [&](const WeightFormat& format, const u8* tile, u32 turn,
                                   u32 column_tile) { shared.add_codes(format, tile, turn, column_tile); });
}

// The block joins its classes' sums, scales them as any norm over `cols` asks, and hands them to
// `finish(turn, upper, lower)`: those of rows `g` and `g + 8`, in each quad's first lane.
template <class Finish>
DEVICE void finish_rows(const Shared& shared, u32 turns, u32 cols, float epsilon, Finish finish) {
    const float scale = norm_scale(cols, epsilon, [&](u32 tile) { return shared.activations[tile].squares; });
    __syncthreads();
    // Four threads share each pair of rows.
    ROLLED for (u32 turn = warp(); turn < turns; turn += block_warps()) {
        float upper = 0.0f, lower = 0.0f;
        UNROLL for (u32 first = 0; first < WARP; first += 4) {
            const u32 source = first + in_quad();
            if (first < classes() && source < classes())
                upper += shared.sum(turn, source, quad()), lower += shared.sum(turn, source, 8 + quad());
        }
        upper = __fmul_rn(warp_sum<1, 4>(upper), scale), lower = __fmul_rn(warp_sum<1, 4>(lower), scale);
        if (in_quad() == 0) finish(turn, upper, lower);
    }
}
