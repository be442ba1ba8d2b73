// A warp's 16 queries in the prefill kernels that keep their scores in registers: which they are, and
// their running softmax.
//
// A query is a head of a token, with a KV head's group of heads innermost. A lane has two, its *halves*.
// Of a tile's positions it has every fourth, from its place in the quad on.
#pragma once
#include <attention/prefill_work.cuh>
#include <panel.cuh>

// A lane's `i`-th sum for one of its halves.
template <int WIDTH> DEVICE float& own_sum(Sums<WIDTH>& sums, u32 i, u32 half) {
    return sums.values[i / 2 * 4 + 2 * half + i % 2];
}

struct SegmentQueries {
    const Prefill& p;
    const Segment& segment;
    u32 kv_head, listed, split;

    DEVICE u32 count() const { return segment.len * p.cache.group(); }
    // Those past the end repeat the last token.
    DEVICE u32 token(u32 query) const { return DIVIDED(min(query, count() - 1), group); }
    DEVICE u32 position(u32 query) const { return segment.position + token(query); }
    DEVICE u32 head(u32 query) const { return kv_head * p.cache.group() + p.cache.in_group(query); }

    // As `align.cu` has left it.
    DEVICE const u16* row(u32 query) const {
        const u64 index = u64(segment.first_token + token(query)) * p.cache.heads() + head(query);
        return p.inputs.queries + index * STRIP * CONSTANT(key_strips);
    }

    // Its index in `Partials`.
    DEVICE u64 partial(u32 query) const {
        return (u64(p.first_listed[listed] + token(query)) * p.cache.heads() + head(query)) * p.splits + split;
    }
};

// Leaves one half only the positions of its tile that lie in `[from, to)`.
template <int POSITIONS> DEVICE void mask_scores(Sums<POSITIONS>& scores, u32 half, int from, int to) {
    from -= in_quad(), to -= in_quad();
    UNROLL for (int i = 0; i < POSITIONS / 4; i++) {
        if (4 * i < from || 4 * i >= to) own_sum(scores, i, half) = MASKED;
    }
}

struct Softmax {
    float highest[2] = {LOWEST_SCORE, LOWEST_SCORE};
    float totals[2] = {};  // the lane's share
    float kept[2];         // the factors that `scale` applies

    // Turns scores into weights, and says whether the sums so far have to be scaled. Each half's scores may come
    // in a positive unit of their own.
    template <int POSITIONS> DEVICE bool weigh(Sums<POSITIONS>& scores, const float (&units)[2] = {1.0f, 1.0f}) {
        float raised[2];
        UNROLL for (u32 half = 0; half < 2; half++) {
            float own[2] = {own_sum(scores, 0, half), own_sum(scores, 1, half)};
            UNROLL for (u32 i = 2; i < POSITIONS / 4; i++) own[i % 2] = fmaxf(own[i % 2], own_sum(scores, i, half));
            raised[half] = fmaxf(own[0], own[1]) * units[half];
        }
        // Weights may pass 1 by a little, which f16 has room for, so the sums are seldom scaled.
        constexpr float SLACK = 4.0f;
        const bool has_risen = __any_sync(ALL_LANES, raised[0] > highest[0] + SLACK || raised[1] > highest[1] + SLACK);
        kept[0] = kept[1] = 1.0f;
        if (has_risen) {
            UNROLL for (u32 half = 0; half < 2; half++) {
                const float now = fmaxf(highest[half], warp_max<1, 4>(raised[half]));
                kept[half] = fast_exp2(highest[half] - now);
                highest[half] = now, totals[half] *= kept[half];
            }
        }
        UNROLL for (u32 pair = 0; pair < POSITIONS / 4; pair++) {
            float* two = scores.values + 2 * pair;
            UNROLL for (u32 i = 0; i < 2; i++) two[i] = fast_exp2(fmaf(two[i], units[pair % 2], -highest[pair % 2]));
            totals[pair % 2] += two[0] + two[1];
        }
        return has_risen;
    }

    template <int WIDTH> DEVICE void scale(Sums<WIDTH>& sums) const {
        UNROLL for (u32 i = 0; i < WIDTH / 2; i++) own_sum(sums, i / 2, i % 2) *= kept[i % 2];
    }
};

// A tile's weights, as A operands of the values' type.
template <int POSITIONS> struct Weights {
    uint4 steps[POSITIONS / 16];

    DEVICE void round(const Sums<POSITIONS>& weighed) {
        UNROLL for (u32 step = 0; step < POSITIONS / 16; step++) {
            u32 pairs[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                const float* two = weighed.values + 8 * step + 2 * i;
                pairs[i] = CONSTANT(value_is_bfloat) ? bf16_pair(two[0], two[1]) : small_f16_pair(two[0], two[1]);
            }
            steps[step] = pack(pairs);
        }
    }

    // Within a group of products: adds those with a panel of values.
    template <int WIDTH> DEVICE void add_values(const u8* panel, Sums<WIDTH>& sums) const {
        UNROLL for (u32 step = 0; step < POSITIONS / 16; step++) {
            if (CONSTANT(value_is_bfloat)) sums.template multiply<true, true>(steps[step], panel, step);
            else sums.multiply(steps[step], panel, step);
        }
    }
};
