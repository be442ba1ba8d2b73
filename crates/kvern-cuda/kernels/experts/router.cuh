// How a token chooses its experts, as `Router::choose` in `kvern-formats` defines it.
//
// A token has a *slot* for each expert that it uses, the best first, and then one for any shared expert.
#pragma once
#include <activation.cuh>

DEVICE u32 experts() { return CONSTANT(experts); }
DEVICE u32 used() { return CONSTANT(used); }
DEVICE u32 slots() { return used() + CONSTANT(has_shared); }

// What one slot holds. The shared expert is expert 0 of its own matrices.
struct Choice {
    u32 expert;
    float weight;
};

// NaN becomes the lowest finite number, and an infinity the nearest.
DEVICE float make_finite(float value) { return clamp(value, 0x1.fffffep127f); }

// Integers in the order of finite numbers, all above 0. Both zeros give the same.
DEVICE u32 to_key(float value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? 0 - bits : bits | 0x80000000;
}

DEVICE float from_key(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : 0 - key); }

struct Router {
    const float* logits;         // [tokens][experts], with their bias
    const float* shared_logits;  // [tokens], or null where the shared expert's weight is 1
    const float* choice_bias;    // [experts], or null
    const float* expert_scales;  // [experts], or null
    const u32* places;           // as in `Stack`, if the CPU computes the absent experts, or else null
    float scale;                 // the sum of a token's weights
    u32 resident;

    // A warp finds a token's first `count` slots, one for each lane. The weights need all of them.
    // Any logits give distinct experts that exist.
    DEVICE Choice choose(u32 token, u32 count) const {
        constexpr u32 MOST_OWN = MAX_EXPERTS / WARP;
        const bool is_sigmoid = CONSTANT(is_sigmoid);
        const u32 own_count = CONSTANT(lane_experts);
        const auto own_expert = [](u32 i) { return WARP * i + lane(); };
        // The loads pass the L1 cache, since a kernel may call this before `wait_for_inputs`.
        const float* row = logits + u64(token) * experts();
        const float shared_logit = shared_logits ? __ldcg(shared_logits + token) : 0.0f;
        u32 keys[MOST_OWN];
        UNROLL for (u32 i = 0; i < MOST_OWN; i++) {
            if (i >= own_count) continue;
            const u32 expert = min(own_expert(i), experts() - 1);
            float merit = make_finite(__ldcg(row + expert));
            if (is_sigmoid) merit = make_finite(sigmoid(merit) + (choice_bias ? choice_bias[expert] : 0.0f));
            keys[i] = own_expert(i) < experts() ? to_key(merit) : 0;
        }

        u32 chosen = 0, chosen_key = 0;
        ROLLED for (u32 slot = 0; slot < min(count, used()); slot++) {
            u32 own_best = 0, earliest = NONE;
            UNROLL for (u32 i = 0; i < MOST_OWN; i++) {
                if (i < own_count) own_best = max(own_best, keys[i]);
            }
            const u32 best = __reduce_max_sync(ALL_LANES, own_best);
            UNROLL for (u32 i = 0; i < MOST_OWN; i++) {
                if (i < own_count) earliest = min(earliest, keys[i] == best ? own_expert(i) : NONE);
            }
            const u32 expert = __reduce_min_sync(ALL_LANES, earliest);
            // A mask, since the compiler makes a choice of one key an index, and so moves them to memory.
            UNROLL for (u32 i = 0; i < MOST_OWN; i++) {
                if (i < own_count) keys[i] &= 0 - u32(own_expert(i) != expert);
            }
            if (lane() == slot) chosen = expert, chosen_key = best;
        }

        const float highest = from_key(__shfl_sync(ALL_LANES, chosen_key, 0));
        float score = is_sigmoid ? sigmoid(make_finite(__ldcg(row + chosen)))
                                 : fast_exp2(LOG2_E * (from_key(chosen_key) - highest));
        if (lane() >= used()) score = 0.0f;
        float weight = scale * __fdividef(score, fmaxf(warp_sum(score), LEAST_SCORE_SUM));
        if (CONSTANT(has_expert_scales)) weight *= expert_scales[chosen];
        if (CONSTANT(has_places) && places && places[chosen] >= resident) weight = 0.0f;
        return {chosen, lane() < used() ? weight : shared_logits ? sigmoid(shared_logit) : 1.0f};
    }
};
