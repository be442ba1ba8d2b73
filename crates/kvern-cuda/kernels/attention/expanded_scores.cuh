// The two ways in which a warp of `expanded.cu` scores a panel of keys: in f16, and in bytes.
//
// `prepare` runs while none of the warp's products do, and `start` starts them. After `finish`, which waits until at
// most `PENDING` later groups are unfinished, the panel is free and `scores` are there, in each half's `units`.
#pragma once
#include <attention/expanded_ring.cuh>

struct F16Scorer {
    static constexpr bool TAKES_OWN_PAGE = true, LANES_READ_PANEL = false;

    const u8* query_panel;
    Sums<POSITIONS> scores;
    const float units[2] = {1.0f, 1.0f};

    DEVICE void prepare(const OwnTiles&, u32, const u8*) const {}

    DEVICE void start(const u8* keys) {
        scores.begin();
        scores.multiply_panels<false>(query_panel, keys, 0);
        UNROLL for (u32 step = 1; step < COLUMNS / 16; step++) scores.multiply_panels(query_panel, keys, step);
        scores.end();
    }

    template <int PENDING> DEVICE void finish() { scores.wait<PENDING>(), scores.pin_values(); }
};

// The warp's queries, each rounded to bytes under a scale of its own, as the CPU does. That error is small beside the
// codes' own, but not beside a page's mean, which may be far longer than they are. So means are scored in f16.
struct ByteQueries {
    static constexpr u32 STEPS = COLUMNS / 32;

    // Those below it are the groups' turns.
    static constexpr u32 BARRIER = 3;

    u8* query_panel;
    uint4 steps[STEPS];  // with `HOLDS_BYTES`
    float units[2];
    // As a product leaves them, for pages `2c` and `2c + 1` of the latest `MEAN_PAGES`.
    float mean_scores[4] = {};

    DEVICE ByteQueries(u8* query_panel, u32 share) : query_panel(query_panel) {
        if (!CONSTANT(has_byte_keys)) return;
        float largest[2] = {}, factors[2];
        UNROLL_8 for (u32 step = 0; step < 2 * STEPS; step++) {
            u32 pairs[4];
            unpack(load_rows(query_panel, step), pairs);
            UNROLL for (u32 i = 0; i < 8; i++) largest[i / 2 % 2] =
                fmaxf(largest[i / 2 % 2], fabsf(from_f16(pairs[i / 2] >> i % 2 * 16)));
        }
        UNROLL for (u32 half = 0; half < 2; half++) {
            units[half] = fmaxf(warp_max<1, 4>(largest[half]), LEAST_F16) * (1.0f / 127.0f);
            factors[half] = fast_reciprocal(units[half]);
        }
        const auto rounded = [&](u32 step) -> uint4 {
            const uint4 first = load_rows(query_panel, 2 * step), second = load_rows(query_panel, 2 * step + 1);
            return {round(first.x, first.z, factors[0]), round(first.y, first.w, factors[1]),
                    round(second.x, second.z, factors[0]), round(second.y, second.w, factors[1])};
        };
        if constexpr (HOLDS_BYTES) {
            UNROLL for (u32 step = 0; step < STEPS; step++) steps[step] = rounded(step);
        } else {
            UNROLL_4 for (u32 step = share; step < STEPS; step += SHARES) store_rows(byte_panel(), step, rounded(step));
            publish_panel();
            barrier_wait(BARRIER, SHARES * GROUP);
        }
    }

    DEVICE u8* byte_panel() const { return query_panel + F16_QUERY_BYTES; }

    // Starts a group of products with a panel of keys.
    DEVICE void multiply(const u8* levels, Sums<POSITIONS, u32>& products) {
        if constexpr (HOLDS_BYTES) {
            products.begin(steps);
            products.multiply_bytes<false>(steps[0], levels, 0);
            UNROLL for (u32 step = 1; step < STEPS; step++) products.multiply_bytes(steps[step], levels, step);
        } else {
            products.begin();
            products.multiply_byte_panels<false>(byte_panel(), levels, 0);
            UNROLL for (u32 step = 1; step < STEPS; step++) products.multiply_byte_panels(byte_panel(), levels, step);
        }
        products.end();
    }

    // A pair of each of two octets, in the order of `KeyProducer::expand_to_bytes`.
    static DEVICE u32 round(u32 first, u32 second, float factor) {
        // Added to this, a small number is rounded, and becomes the lowest byte.
        constexpr float TO_BYTE = 3 << 22;
        const auto two = [&](u32 pair) {
            return permute_bytes(__float_as_uint(fmaf(first_f16(pair), factor, TO_BYTE)),
                                 __float_as_uint(fmaf(second_f16(pair), factor, TO_BYTE)), 0x0040);
        };
        return permute_bytes(two(first), two(second), 0x5410);
    }

    DEVICE void score_means(const u8* means) {
        const u32* own = (const u32*)means + lane();
        float sums[2][4] = {};
        UNROLL for (u32 step = 0; step < 2 * STEPS; step++)
            mma_f16(sums[step % 2], load_rows(query_panel, step), own[2 * step * WARP], own[(2 * step + 1) * WARP]);
        UNROLL for (u32 i = 0; i < 4; i++) mean_scores[i] = (sums[0][i] + sums[1][i]) * fast_reciprocal(units[i / 2]);
    }

    // In the half's unit.
    DEVICE float mean_score(u32 half, u32 page_index) const {
        const float own = page_index % 2 ? mean_scores[2 * half + 1] : mean_scores[2 * half];
        return __shfl_sync(ALL_LANES, own, 4 * quad() + page_index % MEAN_PAGES / 2);
    }
};

struct ByteScorer {
    static constexpr bool TAKES_OWN_PAGE = false, LANES_READ_PANEL = true;

    ByteQueries& queries;
    u32 zero;
    const float (&units)[2] = queries.units;
    float mean_scores[2];
    float scales[POSITIONS / 4];  // of the lane's positions
    Sums<POSITIONS, u32> products;
    Sums<POSITIONS> scores;

    // Loads from shared memory would wait behind the warp's products, so they all come first.
    DEVICE void prepare(const OwnTiles& tiles, u32 index, const u8* keys) {
        if (tiles.brings_means(index)) queries.score_means(keys + ByteKeys::MEANS);
        UNROLL for (u32 half = 0; half < 2; half++) mean_scores[half] =
            queries.mean_score(half, tiles.page_index(index));
        const float4* own = (const float4*)(keys + ByteKeys::SCALES) + in_quad();
        UNROLL for (u32 i = 0; i < POSITIONS / 4; i += 4) unpack(own[i], scales + i);
        UNROLL for (u32 step = 0; HOLDS_BYTES && step < ByteQueries::STEPS; step++)
            keep_operand(queries.steps[step], zero);
    }

    DEVICE void start(const u8* keys) { queries.multiply(keys + ByteKeys::LEVELS, products); }

    template <int PENDING> DEVICE void finish() {
        products.wait<PENDING>(), products.pin_values();
        UNROLL for (u32 i = 0; i < POSITIONS / 2; i++) scores.values[i] =
            fmaf(int(products.values[i]), scales[i / 4 * 2 + i % 2], mean_scores[i / 2 % 2]);
    }
};
