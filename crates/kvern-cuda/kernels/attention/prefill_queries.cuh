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

// A tile's weights, as A operands of the values' type.
template <int POSITIONS> struct Weights {
    uint4 steps[POSITIONS / 16];

    // `pair` counts the lane's pairs of scores, as they lie in `Sums`.
    DEVICE void put(u32 pair, float first, float second) {
        const u32 rounded = CONSTANT(value_is_bfloat) ? bf16_pair(first, second) : small_f16_pair(first, second);
        uint4& step = steps[pair / 4];
        (pair % 4 == 0 ? step.x : pair % 4 == 1 ? step.y : pair % 4 == 2 ? step.z : step.w) = rounded;
    }

    // Within a group of products: adds those with a panel of values.
    template <int WIDTH> DEVICE void add_values(const u8* panel, Sums<WIDTH>& sums) const {
        UNROLL for (u32 step = 0; step < POSITIONS / 16; step++) {
            if (CONSTANT(value_is_bfloat)) sums.template multiply<true, true>(steps[step], panel, step);
            else sums.multiply(steps[step], panel, step);
        }
    }
};

// Weights are relative to a high score, which is replaced only when they would outgrow f16. So most tiles are spared
// both the search for their highest score and a scaling of the sums.
struct Softmax {
    float highest[2] = {LOWEST_SCORE, LOWEST_SCORE};
    float totals[2] = {};  // the lane's share

    // Weighs a tile's scores, of which each half's may have a positive unit of its own. `sums` are the `parts` of
    // the sums so far.
    template <int POSITIONS, int WIDTH>
    DEVICE void weigh(bool is_first, Sums<POSITIONS>& scores, const float (&units)[2], Weights<POSITIONS>& weights,
                      Sums<WIDTH>* sums, u32 parts) {
        constexpr float MOST_TOTAL = 4096.0f;
        float own[2];
        ROLLED for (bool raises = is_first;; raises = true) {
            if (raises) raise(scores, units, sums, parts);
            // An exponential takes eight cycles. No branch comes between these, so that the rest fills that time.
            UNROLL for (u32 pair = 0; pair < POSITIONS / 4; pair++) {
                const u32 half = pair % 2;
                const auto weight = [&](u32 i) {
                    return fast_exp2(fmaf(scores.values[2 * pair + i], units[half], -highest[half]));
                };
                const float first = weight(0), second = weight(1);
                own[half] = pair < 2 ? first + second : own[half] + (first + second);
                weights.put(pair, first, second);
            }
            if (raises || !__any_sync(ALL_LANES, own[0] > MOST_TOTAL || own[1] > MOST_TOTAL)) break;
        }
        totals[0] += own[0], totals[1] += own[1];
    }

    template <int POSITIONS, int WIDTH>
    DEVICE void raise(Sums<POSITIONS>& scores, const float (&units)[2], Sums<WIDTH>* sums, u32 parts) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            float peaks[2] = {own_sum(scores, 0, half), own_sum(scores, 1, half)};
            UNROLL for (u32 i = 2; i < POSITIONS / 4; i++) peaks[i % 2] = fmaxf(peaks[i % 2], own_sum(scores, i, half));
            const float now = fmaxf(highest[half], warp_max<1, 4>(fmaxf(peaks[0], peaks[1])) * units[half]);
            const float kept = fast_exp2(highest[half] - now);
            highest[half] = now, totals[half] *= kept;
            UNROLL for (u32 i = 0; i < parts * WIDTH / 4; i++) own_sum(sums[i / (WIDTH / 4)], i % (WIDTH / 4), half) *=
                kept;
        }
    }
};
