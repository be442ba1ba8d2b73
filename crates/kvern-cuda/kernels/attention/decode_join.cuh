// How a block of the decode kernel joins the results of its teams.
#pragma once
#include <attention/decode_shared.cuh>

constexpr u32 MOST_TEAMS = 16;

// A warp leaves one set's results for `join_teams`. Strips that its part shares with the last are left to that.
DEVICE void hand_in(const Attention& attention, u32 set, const Shared& shared, u32 team, u32 part, u32 first_strip,
                    u32 query_count) {
    const u32 part_strips = CONSTANT(part_strips);
    UNROLL for (u32 q = 0; q < 2; q++) {
        const u32 query = 2 * in_quad() + q;
        const float total = warp_sum<4>(attention.totals[set][q]);
        if (query >= query_count) continue;
        if (quad() == 0 && part == 0) shared.totals[team * QUERIES + query] = {attention.highest[set][q], total};
        float* row = shared.team_sums + (team * query_count + query) * sums_pitch() + STRIP * first_strip + 4 * quad();
        UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
            if (strip >= part_strips || first_strip + strip < part * part_strips) continue;
            const float (&sums)[4][2] = attention.sums[set][strip];
            store(row + STRIP * strip, float4{sums[0][q], sums[1][q], sums[2][q], sums[3][q]});
        }
    }
}

// A warp joins the teams' sums for one query, into its scratch. Returns the highest score and the total.
DEVICE float2 join_teams(const Pages& values, const Shared& shared, u32 query, u32 query_count, u32 paged_teams) {
    const float2 own = lane() < teams() ? shared.totals[lane() * QUERIES + query] : float2{LOWEST_SCORE, 0.0f};
    const float highest = warp_max(own.x), weight = fast_exp2(own.x - highest);
    const u32 width = values.width();
    // Every team is read, with a weight of 0 where it is not wanted, so that no load waits for a branch.
    const auto add_teams = [&](float own_weight, bool starts) {
        ROLLED for (u32 start = 0; start < width; start += CHUNK) {
            const u32 column = min(start + 4 * lane(), width - 4);
            const bool is_inside = start + 4 * lane() < width;
            float joined[4], part[4];
            unpack(starts || !is_inside ? float4{} : load<float4>(shared.scratch + column), joined);
            UNROLL for (u32 team = 0; team < MOST_TEAMS; team++) {
                if (team >= teams()) continue;
                unpack(load<float4>(shared.team_sums + (team * query_count + query) * sums_pitch() + column), part);
                const float factor = __shfl_sync(ALL_LANES, own_weight, team);
                UNROLL for (u32 i = 0; i < 4; i++) joined[i] += factor * part[i];
            }
            if (is_inside) store(shared.scratch + column, pack(joined));
        }
    };
    // A slot's rows are not rotated, and the sums of sealed pages are.
    const bool has_unrotated = values.codec.coding.family == SEALED && paged_teams < teams();
    const bool is_unrotated = has_unrotated && lane() >= paged_teams;
    if (has_unrotated) {
        add_teams(is_unrotated ? weight : 0.0f, true);
        values.codec.rotation.apply(shared.scratch, width, false);
    }
    add_teams(is_unrotated ? 0.0f : weight, !has_unrotated);
    return {highest, warp_sum(__fmul_rn(weight, own.y))};
}
