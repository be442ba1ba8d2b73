// Which panels a block of `expanded.cu` reads, and how they reach its shared memory.
#pragma once
#include <attention/expanded.cuh>
#include <attention/prefill_queries.cuh>

constexpr u32 GROUP = 4 * WARP;
constexpr u32 GROUP_QUERIES = 64;
// Queries are a panel of f16. As bytes they lie in registers, or where those have no room, in a panel after that one.
constexpr bool HOLDS_BYTES = COLUMNS <= 256;
constexpr u32 F16_QUERY_BYTES = 2 * GROUP_QUERIES * COLUMNS;
constexpr u32 QUERY_BYTES = F16_QUERY_BYTES + (HOLDS_BYTES ? 0 : GROUP_QUERIES * COLUMNS);

DEVICE u32 groups() { return CONSTANT(groups); }

// Groups that take the shares of the same queries have one panel of them.
DEVICE u32 query_panels() { return groups() / SHARES; }

// What is copied of a panel.
struct Panel {
    const u8* start;
    u32 bytes;
};

// The tiles that a block visits: its split of the round's pages, and then any of the segment's own.
struct OwnTiles {
    const Expanded& p;
    u32 kv_head, listed;
    u32 first, paged_count, count;

    DEVICE OwnTiles(const Expanded& p, const SegmentQueries& queries, u32 last_query)
        : p(p), kv_head(queries.kv_head), listed(queries.listed) {
        const u32 all = PAGE_PANELS * p.pages_before(queries.segment), splits = p.prefill.splits;
        first = all * queries.split / splits, paged_count = all * (queries.split + 1) / splits - first;
        const bool has_own = p.first_page == 0 && queries.split + 1 == splits;
        count = paged_count + (has_own ? queries.position(last_query) % PAGE_TOKENS / POSITIONS + 1 : 0);
    }

    DEVICE u32 page_index(u32 index) const { return p.first_page + (first + index) / PAGE_PANELS; }
    DEVICE bool has_byte_keys(u32 index) const { return index < paged_count && ByteKeys::are_in(page_index(index)); }

    // Whether a tile with such keys is the first that needs the means in its panel.
    DEVICE bool brings_means(u32 index) const {
        const u32 page = page_index(index);
        const bool starts_page = (first + index) % PAGE_PANELS == 0;
        return index == 0 || (starts_page && (page % MEAN_PAGES == 0 || page == ByteKeys::FIRST_PAGE));
    }

    // A tile's keys are used before the last one's values, so the order is K0, K1, V0, K2, V1 and so on.
    DEVICE Panel panel(u32 number) const {
        const u32 side = number == 0 || (number % 2 == 1 && number + 1 != 2 * count) ? KEYS : VALUES;
        const u32 index = side == KEYS ? (number + 1) / 2 : (number - 1) / 2;
        const u32 tile =
            index < paged_count ? first + index : PAGE_PANELS * (p.round_pages + listed) + index - paged_count;
        const u8* start = p.of_page(tile / PAGE_PANELS, kv_head, side) + tile % PAGE_PANELS * PANEL_BYTES;
        if (side == VALUES || !has_byte_keys(index)) return {start, PANEL_BYTES};
        return {start, brings_means(index) ? ByteKeys::END : ByteKeys::MEANS};
    }
};

// The panels on their way through shared memory, in the order of their numbers.
struct Ring {
    const OwnTiles& tiles;

    static DEVICE u8* place(u32 number) { return shared_memory() + number % PLACES * PANEL_BYTES; }
    static DEVICE u8* end() { return shared_memory() + PLACES * PANEL_BYTES; }

#if HOPPER
    static constexpr u32 PLACES = COLUMNS == 128 ? 6 : COLUMNS == 256 ? 5 : 4;

    // They follow the queries.
    static DEVICE u64* full(u32 number) { return (u64*)(end() + query_panels() * QUERY_BYTES) + number % PLACES; }
    static DEVICE u64* empty(u32 number) { return full(number) + PLACES; }

    DEVICE void prepare() const {
        if (threadIdx.x < PLACES)
            prepare_signal(full(threadIdx.x), 1), prepare_signal(empty(threadIdx.x), GROUP * groups());
    }

    // One thread does this.
    DEVICE void copy_all() const {
        ROLLED for (u32 number = 0; number < 2 * tiles.count; number++) {
            const Panel panel = tiles.panel(number);
            if (number >= PLACES) wait_for_signal(empty(number), number / PLACES - 1);
            start_bulk_copy(place(number), panel.start, panel.bytes, full(number));
        }
    }

    DEVICE const u8* take(u32 number) const {
        wait_for_signal(full(number), number / PLACES);
        return place(number);
    }

    // One lane speaks for its warp if only their products have read the panel.
    DEVICE void give_back(u32 number, bool have_lanes_read = false) const {
        if (have_lanes_read) raise_signal(empty(number));
        else if (lane() == 0) raise_signal(empty(number), WARP);
    }
#else
    static constexpr u32 PLACES = COLUMNS == 128 ? 4 : 2;

    DEVICE void start_copy(u32 number) const {
        if (number < 2 * tiles.count) {
            const Panel panel = tiles.panel(number);
            UNROLL_4 for (u32 offset = 16 * threadIdx.x; offset < panel.bytes; offset += 16 * GROUP * groups())
                start_copy_16(place(number) + offset, panel.start + offset);
        }
        end_copy_group();
    }

    DEVICE void prepare() const { UNROLL for (u32 number = 0; number + 1 < PLACES; number++) start_copy(number); }

    // Products are finished when they return, so the barrier frees the last panel's place.
    DEVICE const u8* take(u32 number) const {
        wait_for_copies<PLACES - 2>();
        __syncthreads();
        start_copy(number + PLACES - 1);
        return place(number);
    }

    DEVICE void give_back(u32, bool = false) const {}
#endif
};
