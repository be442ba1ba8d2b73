// A sequence's pages as panels in global memory, from `expand.cu` for `expanded.cu`.
//
// Where many queries of one sequence attend, each page is expanded once for all of them. The panels
// have room for a *round* of earlier pages, and a deep context takes several rounds. The segments' own
// pages come with the first. Both kernels are compiled for three sizes of `COLUMNS`, the heads' window.
#pragma once
#include <attention/prefill_work.cuh>
#include <panel.cuh>

// The positions of a panel: as many as leave a warp room for their scores.
constexpr u32 POSITIONS = COLUMNS == 512 ? 32 : HOPPER && COLUMNS == 128 ? 128 : 64;
constexpr u32 PAGE_PANELS = PAGE_TOKENS / POSITIONS;
constexpr u32 PANEL_BYTES = 2 * POSITIONS * COLUMNS;
// A panel of values is cut into parts of so many columns.
constexpr u32 PART_COLUMNS = 128;
constexpr u32 PART_BYTES = 2 * POSITIONS * PART_COLUMNS;
// A warp of `expanded.cu` has room for the sums of one *share* of the columns, and a block of `expand.cu` for its
// codes.
constexpr u32 SHARES = COLUMNS == 512 ? 2 : 1;
constexpr u32 SHARE_COLUMNS = COLUMNS / SHARES;
constexpr u32 SHARE_PARTS = SHARE_COLUMNS / PART_COLUMNS;

// The keys of a sealed page with few bits are multiplied as bytes, which the tensor cores do twice as fast. Their
// panel then has these three things.
struct ByteKeys {
    // The codes' levels, exactly: a panel of bytes.
    static constexpr u32 LEVELS = 0;
    // The rows' scales, in f32: `[POSITIONS / 16][c][4]`, for positions `c`, `c + 4` and so on.
    static constexpr u32 SCALES = POSITIONS * COLUMNS;
    // The means of `MEAN_PAGES` pages, from a multiple of that: a panel of f16, in which no earlier page's is valid.
    static constexpr u32 MEANS = SCALES + 4 * POSITIONS;
    static constexpr u32 END = MEANS + 2 * MEAN_PAGES * COLUMNS;
    // The first page's panel has the sinks, which are not coded.
    static constexpr u32 FIRST_PAGE = 1;

    // For a page before a segment's own.
    static DEVICE bool are_in(u32 page_index) { return CONSTANT(has_byte_keys) && page_index >= FIRST_PAGE; }
};

struct Expanded {
    Prefill prefill;
    u8* panels;  // [the round's pages, then listed segments][KV heads][sides][PAGE_PANELS]
    u32 first_page, round_pages;

    // The first of a page's panels. Index `round_pages + i` is the own page of listed segment `i`.
    DEVICE u8* of_page(u32 index, u32 kv_head, u32 side) const {
        return panels + ((u64(index) * Cache::kv_heads() + kv_head) * 2 + side) * (PAGE_PANELS * PANEL_BYTES);
    }

    DEVICE Segment segment(u32 listed) const { return prefill.cache.segments[prefill.inputs.segments[listed]]; }

    // How many of the round's pages come before a segment's own.
    DEVICE u32 pages_before(const Segment& own) const {
        return min(max(own.page_index(), first_page) - first_page, round_pages);
    }
};
