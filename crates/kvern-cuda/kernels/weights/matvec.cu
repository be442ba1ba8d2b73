// Products for up to 8 tokens, where the time is that of reading the weights.
//
// A block takes a few row tiles of one matrix, and its warps take those tiles' column tiles in turn.
// Each warp copies its tiles ahead into a ring, from before the last kernel has ended. Every block
// rounds the activations for itself, so no kernel has to come between two products.
#include <weights/matvec_tile.cuh>
#include <weights/product.cuh>

struct Matvec {
    Product product;
    const float* input;  // [tokens][cols]
    const float* norm;   // [cols]
    float epsilon;
    u32 early_tiles;  // that a warp copies before it has asked for its activations
};

DEVICE u32 cols() { return CONSTANT(cols); }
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

    DEVICE float& sum(u32 turn, u32 token, u32 warp, u32 row) const {
        return sums[((turn * tokens + token) * block_warps() + warp) * TILE_ROWS + row];
    }
};

// A warp's tiles on their way from memory. Rings come first in shared memory, and their signals last.
struct Ring {
    u32 own_warp, tile_bytes;

    static constexpr u32 DEPTH = 2;

    DEVICE u8* tile(u32 count) const { return shared_memory() + (own_warp * DEPTH + count % DEPTH) * tile_bytes; }

#if HOPPER
    DEVICE u64* signal(u32 count) const {
        return (u64*)(shared_memory() + CONSTANT(ring_bytes)) - 1 - (own_warp * DEPTH + count % DEPTH);
    }

    DEVICE void prepare() const {
        if (lane() < DEPTH) prepare_signal(signal(lane()), 1);
        __syncwarp();
    }

    DEVICE void start_copy(u32 count, const u8* from, bool exists) const {
        if (exists && lane() == 0) start_bulk_stream(tile(count), from, tile_bytes, signal(count));
    }

    DEVICE void wait(u32 count) const { wait_for_signal(signal(count), count / DEPTH); }
#else
    DEVICE void prepare() const {}

    DEVICE void start_copy(u32 count, const u8* from, bool exists) const {
        UNROLL_4 for (u32 offset = 16 * lane(); offset < tile_bytes && exists; offset += 16 * WARP) {
            start_copy_16(tile(count) + offset, from + offset);
        }
        end_copy_group();
    }

    DEVICE void wait(u32) const {
        wait_for_copies<DEPTH - 1>();
        __syncwarp();
    }
#endif
};

// `meanwhile` runs once in every warp, as soon as its first loads are under way.
template <class Meanwhile> DEVICE void round_activations(const Matvec& p, const Shared& shared, Meanwhile meanwhile) {
    constexpr u32 AT_ONCE = 4;
    const u32 count = shared.tokens * column_tiles();
    const bool has_norm = CONSTANT(has_norm);
    const u32 at_once = CONSTANT(rounded_at_once);
    ROLLED for (u32 first = warp(); first == warp() || first < count; first += at_once * block_warps()) {
        float values[AT_ONCE][8], weights[AT_ONCE][8];
        UNROLL for (u32 turn = 0; turn < AT_ONCE; turn++) {
            if (turn >= at_once) continue;
            const u32 job = min(first + turn * block_warps(), count - 1),
                      token = CONSTANT(is_one_token) ? 0 : DIVIDED(job, column_tiles);
            const u32 column = (job - token * column_tiles()) * TILE_COLUMNS + 64 * in_quad() + 8 * quad();
            load_eight(p.input + token * cols(), column, cols(), values[turn]);
            if (has_norm) load_eight(p.norm, column, cols(), weights[turn]);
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
            if (lane() == 0) tile.scale = __uint_as_float((exponent - 10) << 23), tile.squares = squares;
        }
    }
}

DEVICE void multiply(const Matvec& p, const Target& target, const WeightFormat& format, const Shared& shared, u32 block,
                     u32 turns) {
    // The block's tiles are numbered along its row tiles, and a warp takes every `block_warps`-th.
    const u32 tile_count = turns * column_tiles();
    const u8* first_tile = target.tiles + u64(block * column_tiles()) * format.tile_bytes;
    const u32 skipped = (target.blocks - 1) * column_tiles();
    const u32 own_warp = uniform_warp();
    const Ring ring = {own_warp, format.tile_bytes};
    const auto start_copy = [&](u32 count) {
        const u32 index = count * block_warps() + own_warp;
        ring.start_copy(count, first_tile + u64(index + DIVIDED(index, column_tiles) * skipped) * format.tile_bytes,
                        index < tile_count);
    };
    ring.prepare();
    ROLLED for (u32 count = 0; count < p.early_tiles; count++) start_copy(count);
    if (CONSTANT(has_norm) && 32 * threadIdx.x < cols()) prefetch_line(p.norm + 32 * threadIdx.x);
    if (threadIdx.x < 16) shared.zeros[threadIdx.x] = {};
    ROLLED for (u32 i = threadIdx.x; i < turns * shared.tokens * block_warps() * TILE_ROWS / 4;
                i += WARP * block_warps()) store(shared.sums + 4 * i, float4{});
    wait_for_inputs();
    start_next_kernel();
    round_activations(p, shared,
                      [&] { ROLLED for (u32 count = p.early_tiles; count < Ring::DEPTH; count++) start_copy(count); });
    __syncthreads();

    ROLLED for (u32 count = 0, index = own_warp; index < tile_count; count++, index += block_warps()) {
        const u32 turn = DIVIDED(index, column_tiles);
        const ActivationTile* activations = shared.activations + (index - turn * column_tiles());
        ring.wait(count);
        if (CONSTANT(is_one_token) && format.scaling != UNSCALED) {
            const float2 own = multiply_codes(format, ring.tile(count), *activations, shared.zeros);
            // Even lanes gather row g, and odd ones row g + 8.
            const bool is_odd = lane() % 2;
            const float sum = warp_sum<2, 4>((is_odd ? own.y : own.x) + from_lane_xor(is_odd ? own.x : own.y, 1));
            if (in_quad() < 2) shared.sum(turn, 0, own_warp, 8 * in_quad() + quad()) += sum;
        } else {
            // Lanes beyond the last token multiply it again, and drop the sums.
            float sums[4] = {};
            multiply_tile(format, ring.tile(count), activations[min(quad(), shared.tokens - 1) * column_tiles()], sums);
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 token = 2 * in_quad() + i % 2;
                if (token < shared.tokens)
                    shared.sum(turn, token, warp(), 8 * (i / 2) + quad()) +=
                        activations[token * column_tiles()].scale * sums[i];
            }
        }
        __syncwarp();
        start_copy(count + Ring::DEPTH);
    }
}

KERNEL(matvec, Matvec) {
    const Target& target = p.product.target_of(blockIdx.x);
    const Shared shared(CONSTANT(is_one_token) ? 1 : p.product.tokens);
    // Row tiles are dealt out in turn, so that all blocks together read from front to back.
    const u32 block = blockIdx.x - target.first_block, turns = divide_up(target.row_tiles - block, target.blocks);
    if (CONSTANT(has_second_format) && target.is_second_format)
        multiply(p, target, WEIGHT_FORMAT(second), shared, block, turns);
    else multiply(p, target, WEIGHT_FORMAT(first), shared, block, turns);

    const auto norm_scale = [&](u32 token) {
        if (!CONSTANT(has_norm)) return 1.0f;
        float squares = 0.0f;
        ROLLED for (u32 i = lane(); i < column_tiles(); i += WARP) squares +=
            shared.activations[token * column_tiles() + i].squares;
        return rsqrtf(warp_sum(squares) * __fdividef(1.0f, cols()) + p.epsilon);
    };
    const float first_scale = norm_scale(0);
    __syncthreads();
    // Four threads share each pair of rows.
    ROLLED for (u32 job = warp(); job < turns * shared.tokens; job += block_warps()) {
        const u32 turn = CONSTANT(is_one_token) ? job : job / p.product.tokens, token = job - turn * shared.tokens;
        float upper = 0.0f, lower = 0.0f;
        UNROLL for (u32 first = 0; first < WARP; first += 4) {
            const u32 source = first + in_quad();
            if (first < block_warps() && source < block_warps())
                upper += shared.sum(turn, token, source, quad()), lower += shared.sum(turn, token, source, 8 + quad());
        }
        const float scale = token == 0 ? first_scale : norm_scale(token);
        upper = warp_sum<1, 4>(upper) * scale, lower = warp_sum<1, 4>(lower) * scale;
        if (in_quad() == 0) p.product.finish(target, turn * target.blocks + block, quad(), token, upper, lower);
    }
}
