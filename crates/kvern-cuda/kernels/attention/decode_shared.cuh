// The decode kernel's parameters, and its shared memory.
#pragma once
#include <attention/decode_work.cuh>

struct Decode {
    Cache cache;
    Partials partials;
    const u32* tokens;            // as they are listed
    const u32* starts;            // of each segment, in that list
    const float* queries;         // [tokens][heads][head_size]
    float* output;                // the same
    const float* learned_logits;  // [heads], or null
    float scale;                  // to scores in bits
    // Whether this step has written any page but the tokens' own. If not, reading can start early.
    u32 has_fresh_pages;
    u32 splits_as_alone;
    u32 first_query, end_query;  // this launch's, of each segment and KV head
    u32 lists_all;               // whether the list is the whole batch, in its order
};

// Of the teams' sums, padded so that a quad's queries meet in no bank.
DEVICE u32 sums_pitch() { return STRIP * CONSTANT(value_strips) + 4; }

// Shared memory, as one warp sees it. The level table comes first.
struct Shared {
    u8* buffers[2];    // this warp's, by side
    float* team_sums;  // [teams][queries][sums_pitch]: at the end, in place of the buffers, and if need be the table
    Queries queries;
    float2* totals;  // [teams][QUERIES]: as in `Partials`
    float* windows;  // of either side: one for each warp, and two for each query where they are rotated together
    float* scratch;  // this warp's

    DEVICE Shared(const Decode& p, u32 own_warp) {
        const u32 key_bytes = CONSTANT(key_buffer_bytes), value_bytes = CONSTANT(value_buffer_bytes);
        buffers[KEYS] = shared_memory() + CONSTANT(buffers_offset) + own_warp * (key_bytes + value_bytes);
        buffers[VALUES] = buffers[KEYS] + key_bytes;
        team_sums = (float*)(shared_memory() + CONSTANT(sums_offset));
        uint4* operands = (uint4*)(shared_memory() + CONSTANT(join_bytes));
        queries = {operands, operands + Queries::start(SETS), p.scale};
        totals = (float2*)(queries.rotated + Queries::start(SETS));
        const u32 width = max(p.cache.pages(KEYS).width(), p.cache.pages(VALUES).width());
        windows = (float*)(totals + warps() * QUERIES), scratch = windows + own_warp * width;
    }
};
