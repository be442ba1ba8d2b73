// Which positions each warp of the decode kernel attends to.
//
// A *team* of warps takes a range of the earlier pages' tiles, with a warp for each part of a wide
// head's values. The last few teams of the last split take the segment's own page and the sinks instead.
//
// The ranges decide the rounding, so they are the same for all the rows of a page, though a window
// has left some of their tiles behind.
#pragma once
#include <attention/decode_tiles.cuh>

// The own page's runs, and the sinks.
constexpr u32 OPEN_TILES = PAGE_TOKENS / RUN + 1;

DEVICE u32 teams() { return CONSTANT(teams); }
DEVICE u32 open_teams() { return CONSTANT(open_teams); }

struct Work {
    const Cache& cache;
    Segment segment;
    u32 kv_head;
    u32 first_visible, last_position;  // over all the queries
    u32 first_paged;                   // the first position of an earlier page that any of them sees
    u32 first_common;                  // and that all of them do
    u32 splits;                        // those of the grid that have work
    u32 first_tile, tile_count;        // this team's share of the earlier pages

    // With `is_as_alone`, it takes the splits that a lone token at this depth would have.
    DEVICE Work(const Pass& pass, const Segment& segment, u32 kv_head, u32 team, bool is_as_alone)
        : cache(pass.cache), segment(segment), kv_head(kv_head) {
        const auto first_paged_of = [&](u32 position) {
            return min(max(cache.first_visible(position), cache.has_sinks() ? SINK_TOKENS : 0), own_start());
        };
        first_visible = cache.first_visible(pass.position(0)), last_position = pass.position(pass.count - 1);
        first_paged = first_paged_of(pass.position(0)), first_common = first_paged_of(last_position);

        const u32 start = first_paged_of(own_start()) / RUN, all_tiles = own_start() / RUN - start;
        // As `Block::lone_splits` on the host.
        const u32 wanted = DIVIDED(all_tiles + OPEN_TILES + teams() - 1, teams);
        splits = is_as_alone ? min(wanted <= 2 ? 1 : wanted, gridDim.x) : gridDim.x;
        const u32 all_teams = teams() * splits - open_teams();
        const auto edge = [&](u32 index) {
            return max(start + all_tiles / all_teams * index + all_tiles % all_teams * index / all_teams,
                       first_paged / RUN);
        };
        const u32 index = blockIdx.x * teams() + team;
        first_tile = edge(index);
        tile_count = team < paged_teams() ? edge(index + 1) - first_tile : 0;
    }

    // Of this block.
    DEVICE u32 paged_teams() const { return blockIdx.x + 1 == splits ? teams() - open_teams() : teams(); }
    DEVICE u32 own_start() const { return segment.page_index() * PAGE_TOKENS; }
    DEVICE u32 page_of(u32 index) const { return cache.page_table(segment)[RUN * (first_tile + index) / PAGE_TOKENS]; }

    DEVICE const u8* in_page(u32 side, u32 page) const {
        const Pages pages = cache.pages(side);
        return head_in_page(pages, pages.codec.coding, page, kv_head);
    }

    DEVICE Tile paged_tile(u32 index, u32 page) const {
        const u32 start = RUN * (first_tile + index), first = max(first_paged, start) - start;
        return {in_page(KEYS, page),  in_page(VALUES, page), start % PAGE_TOKENS / RUN, start, first, RUN,
                start >= first_common};
    }

    // Its keys are null if none of it is visible.
    DEVICE Tile open_tile(u32 index) const {
        const bool is_sinks = index + 1 == OPEN_TILES;
        const u32 sinks = cache.has_sinks() && own_start() != 0 ? SINK_TOKENS : 0;
        const u32 start = is_sinks ? 0 : own_start() + RUN * index;
        const u32 first = max(first_visible, start), end = is_sinks ? sinks : min(last_position + 1, start + RUN);
        if (first >= end) return {};
        const auto rows = [&](u32 side) -> const u8* {
            const Pages pages = cache.pages(side);
            if (pages.codec.coding.family != SEALED)
                return in_page(side, cache.page_table(segment)[start / PAGE_TOKENS]);
            if (is_sinks) return cache.sinks_slot(segment) + pages.sink_row(kv_head, 0);
            return cache.open_slot(segment) + pages.open_row(kv_head, 0);
        };
        return {rows(KEYS), rows(VALUES), is_sinks ? 0 : index, start, first - start, end - start, false};
    }
};
