// What the kernels for a few tokens share, where the time is that of reading the weights.
//
// A block takes a few row tiles, in *turns*, and its warps take those tiles' column tiles one after
// another. Each warp copies its tiles ahead into a ring. Every block rounds the activations for
// itself, so no kernel has to come between two products.
#pragma once
#include <weights/matvec_tile.cuh>
#include <weights/product.cuh>

DEVICE u32 column_tiles() { return CONSTANT(column_tiles); }
DEVICE u32 block_warps() { return CONSTANT(warps); }

struct Shared {
    u32 tokens;
    uint4* zeros;                 // [16]
    ActivationTile* activations;  // [tokens][column tiles]
    float* sums;                  // [the block's row tiles][tokens][warps][16 rows]

    DEVICE explicit Shared(u32 tokens) : tokens(tokens) {
        zeros = (uint4*)(shared_memory() + CONSTANT(ring_bytes));
        activations = (ActivationTile*)(zeros + 16);
        sums = (float*)(activations + tokens * column_tiles());
    }

    // The block clears its sums.
    DEVICE void clear(u32 turns) const {
        if (threadIdx.x < 16) zeros[threadIdx.x] = {};
        ROLLED for (u32 i = threadIdx.x; i < turns * tokens * block_warps() * TILE_ROWS / 4; i += WARP * block_warps())
            store(sums + 4 * i, float4{});
    }

    DEVICE float& sum(u32 turn, u32 token, u32 warp, u32 row) const {
        return sums[((turn * tokens + token) * block_warps() + warp) * TILE_ROWS + row];
    }
};

// A tile in memory, and which of the launch's two formats it has.
struct Tile {
    const u8* start;
    bool is_second_format;

    DEVICE u32 bytes() const { return tile_bytes(is_second_format); }

    static DEVICE u32 tile_bytes(bool is_second_format) {
        return CONSTANT(has_second_format) && is_second_format ? CONSTANT(second_tile_bytes)
                                                               : CONSTANT(first_tile_bytes);
    }
};

// A warp's tiles on their way from memory. Rings come first in shared memory, and their signals last.
struct Ring {
    u32 own_warp;

    static constexpr u32 DEPTH = RING_DEPTH;

    DEVICE u32 index(u32 count) const { return own_warp * DEPTH + count % DEPTH; }
    DEVICE u8* place(u32 count) const { return shared_memory() + index(count) * CONSTANT(place_bytes); }

#if HOPPER
    DEVICE u64* signal(u32 count) const { return (u64*)(shared_memory() + CONSTANT(ring_bytes)) - 1 - index(count); }

    DEVICE void prepare() const {
        if (lane() < DEPTH) prepare_signal(signal(lane()), 1);
        __syncwarp();
    }

    DEVICE void start_copy(u32 count, Tile tile, bool exists) const {
        if (exists && lane() == 0) start_bulk_stream(place(count), tile.start, tile.bytes(), signal(count));
    }

    DEVICE void wait(u32 count) const { wait_for_signal(signal(count), count / DEPTH); }
#else
    DEVICE void prepare() const {}

    DEVICE void start_copy(u32 count, Tile tile, bool exists) const {
        UNROLL_4 for (u32 offset = 16 * lane(); offset < tile.bytes() && exists; offset += 16 * WARP) {
            start_copy_16(place(count) + offset, tile.start + offset);
        }
        end_copy_group();
    }

    DEVICE void wait(u32) const {
        wait_for_copies<DEPTH - 1>();
        __syncwarp();
    }
#endif
};

// Where a token's activations for a column tile are: from column `first` of a row of `cols`.
struct Columns {
    const float* row;
    u32 first, cols;
    float weight = 1.0f;  // a factor on their products
};

// The block rounds the `columns_of(token, column tile)`, times the weights of any norm. `meanwhile`
// runs once in every warp, as soon as its first loads are under way.
template <class ColumnsOf, class Meanwhile>
DEVICE void round_activations(const Shared& shared, const float* norm, ColumnsOf columns_of, Meanwhile meanwhile) {
    constexpr u32 AT_ONCE = 4;
    const u32 count = shared.tokens * column_tiles();
    const bool has_norm = CONSTANT(has_norm);
    const u32 at_once = CONSTANT(rounded_at_once);
    ROLLED for (u32 first = warp(); first == warp() || first < count; first += at_once * block_warps()) {
        float values[AT_ONCE][8], weights[AT_ONCE][8], tile_weights[AT_ONCE];
        UNROLL for (u32 turn = 0; turn < AT_ONCE; turn++) {
            if (turn >= at_once) continue;
            const u32 job = min(first + turn * block_warps(), count - 1),
                      token = CONSTANT(is_one_token) ? 0 : DIVIDED(job, column_tiles);
            const Columns columns = columns_of(token, job - token * column_tiles());
            tile_weights[turn] = columns.weight;
            const u32 column = columns.first + 64 * in_quad() + 8 * quad();
            load_eight(columns.row, column, columns.cols, values[turn]);
            if (has_norm) load_eight(norm, column, columns.cols, weights[turn]);
        }
        if (first == warp()) meanwhile();
        UNROLL for (u32 turn = 0; turn < AT_ONCE; turn++) {
            if (turn >= at_once) continue;
            float squares = 0.0f, largest = 0.0f, sum = 0.0f;
            UNROLL for (u32 i = 0; i < 8; i++) {
                float& value = values[turn][i];
                squares += value * value;
                if (has_norm) value *= weights[turn][i];
                largest = fmaxf(largest, fabsf(value));
            }
            // A power of two, which is exact, brings the largest to between 2^10 and 2^11.
            const u32 exponent = max(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)) >> 23, 20u);
            const float factor = __uint_as_float((264 - exponent) << 23);
            if (has_norm) squares = warp_sum(squares);
            u32 pairs[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                pairs[i] = small_f16_pair(values[turn][2 * i] * factor, values[turn][2 * i + 1] * factor);
                sum += first_f16(pairs[i]) + second_f16(pairs[i]);
            }
            sum = warp_sum<4, 8>(sum);
            const u32 job = first + turn * block_warps();
            if (job >= count) continue;
            ActivationTile& tile = shared.activations[job];
            tile.pairs[quad()][in_quad()] = pack(pairs);
            if (quad() % 2 == 0) tile.slab_sums[in_quad()][quad() / 2] = sum;
            if (lane() == 0)
                tile.scale = tile_weights[turn] * __uint_as_float((exponent - 10) << 23), tile.squares = squares;
        }
    }
}

// One warp's share of the block's tiles, which `tile_of(turn, column tile)` finds. They are
// numbered along the row tiles, and the warp takes every `block_warps`-th.
template <class TileOf> struct OwnTiles {
    Ring ring;
    u32 block_tiles;
    TileOf tile_of;

    DEVICE Tile tile(u32 index) const { return tile_of(DIVIDED(index, column_tiles), REMAINDER(index, column_tiles)); }

    DEVICE void start_copy(u32 count) const {
        const u32 index = count * block_warps() + ring.own_warp;
        ring.start_copy(count, tile(index), index < block_tiles);
    }

    // Starts to copy the warp's tiles from the `first`-th to before the `end`-th.
    DEVICE void start_copies(u32 first, u32 end) const {
        ROLLED for (u32 count = first; count < end; count++) start_copy(count);
    }

    // Adds each tile's products to the block's sums, once the ring has been filled.
    DEVICE void multiply(const Shared& shared) const {
        ROLLED for (u32 count = 0, index = ring.own_warp; index < block_tiles; count++, index += block_warps()) {
            const bool is_second_format = CONSTANT(has_second_format) && tile(index).is_second_format;
            ring.wait(count);
            if (is_second_format) add_tile(WEIGHT_FORMAT(second), shared, count, index);
            else add_tile(WEIGHT_FORMAT(first), shared, count, index);
            __syncwarp();
            start_copy(count + Ring::DEPTH);
        }
    }

    DEVICE void add_tile(const WeightFormat& format, const Shared& shared, u32 count, u32 index) const {
        const u32 turn = DIVIDED(index, column_tiles);
        const ActivationTile* activations = shared.activations + (index - turn * column_tiles());
        if (CONSTANT(is_one_token) && format.scaling != UNSCALED) {
            const float2 own = multiply_codes(format, ring.place(count), *activations, shared.zeros);
            // Even lanes gather row g, and odd ones row g + 8.
            const bool is_odd = lane() % 2;
            const float sum = warp_sum<2, 4>((is_odd ? own.y : own.x) + from_lane_xor(is_odd ? own.x : own.y, 1));
            if (in_quad() < 2) shared.sum(turn, 0, ring.own_warp, 8 * in_quad() + quad()) += sum;
            return;
        }
        // Lanes beyond the last token multiply it again, and drop the sums.
        float sums[4] = {};
        multiply_tile(format, ring.place(count), activations[min(quad(), shared.tokens - 1) * column_tiles()], sums);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 token = 2 * in_quad() + i % 2;
            if (token < shared.tokens)
                shared.sum(turn, token, ring.own_warp, 8 * (i / 2) + quad()) +=
                    activations[token * column_tiles()].scale * sums[i];
        }
    }
};

// The warp's tiles of a block with so many turns, with its ring ready.
template <class TileOf> DEVICE OwnTiles<TileOf> own_tiles(u32 turns, TileOf tile_of) {
    const Ring ring = {uniform_warp()};
    ring.prepare();
    return {ring, turns * column_tiles(), tile_of};
}

// The block joins its warps' sums, scales them as any norm over `cols` asks, and hands them to
// `finish(turn, token, upper, lower)`: those of rows `g` and `g + 8`, in each quad's first lane.
template <class Finish>
DEVICE void finish_rows(const Shared& shared, u32 turns, u32 cols, float epsilon, Finish finish) {
    const auto norm_scale = [&](u32 token) {
        if (!CONSTANT(has_norm)) return 1.0f;
        float squares = 0.0f;
        ROLLED for (u32 i = lane(); i < column_tiles(); i += WARP) squares +=
            shared.activations[token * column_tiles() + i].squares;
        return rsqrtf(warp_sum(squares) * __fdividef(1.0f, cols) + epsilon);
    };
    const float first_scale = norm_scale(0);
    __syncthreads();
    // Four threads share each pair of rows.
    ROLLED for (u32 job = warp(); job < turns * shared.tokens; job += block_warps()) {
        const u32 turn = CONSTANT(is_one_token) ? job : job / shared.tokens, token = job - turn * shared.tokens;
        float upper = 0.0f, lower = 0.0f;
        UNROLL for (u32 first = 0; first < WARP; first += 4) {
            const u32 source = first + in_quad();
            if (first < block_warps() && source < block_warps())
                upper += shared.sum(turn, token, source, quad()), lower += shared.sum(turn, token, source, 8 + quad());
        }
        const float scale = token == 0 ? first_scale : norm_scale(token);
        upper = warp_sum<1, 4>(upper) * scale, lower = warp_sum<1, 4>(lower) * scale;
        if (in_quad() == 0) finish(turn, token, upper, lower);
    }
}
