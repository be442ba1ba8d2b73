// What the indexer's kernels share. `Indexer` in `kvern-ops` defines the op.
#pragma once
#include <cache/pages.cuh>

struct Index {
    u16* keys;  // [pages][PAGE_BLOCKS][size], in f16
    const Segment* segments;
    const u32* token_segments;
    const u32* page_tables;
    u32* scores;                 // [the pass's tokens][stride]: bits of floats that are 0 or more
    u32 first_token, end_token;  // of the pass
    u32 stride, budget;

    DEVICE Segment segment_of(u32 token) const { return segments[token_segments[token]]; }

    static DEVICE u32 position(const Segment& segment, u32 token) {
        return segment.position + token - segment.first_token;
    }

    // Those that are whole, up to a token.
    static DEVICE u32 blocks(const Segment& segment, u32 token) {
        return (position(segment, token) + 1) / BLOCK_TOKENS;
    }

    DEVICE u16* page(const Segment& segment, u32 index) const {
        return keys + u64(page_tables[segment.tables[0] + index]) * PAGE_BLOCKS * CONSTANT(size);
    }
};
