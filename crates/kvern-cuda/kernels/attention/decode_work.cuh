// Which positions each warp of the decode kernel attends to.
//
// A *team* of warps takes a range of the earlier pages' tiles, with a warp for each part of a wide
// head's values. The last few teams of the last split take the token's own page and the sinks instead.
#pragma once
#include <attention/decode_tiles.cuh>

// The own page's runs, and the sinks.
constexpr u32 OPEN_TILES = PAGE_TOKENS / RUN + 1;

DEVICE u32 teams() { return CONSTANT(teams); }
DEVICE u32 open_teams() { return CONSTANT(open_teams); }
// Of this block.
DEVICE u32 paged_teams() { return blockIdx.x + 1 == gridDim.x ? teams() - open_teams() : teams(); }

struct Work {
    const Cache& cache;
    Segment segment;
    u32 kv_head;
    u32 position, first_visible;
    u32 first_paged;             // the first visible position that is read from an earlier page
    u32 first_tile, tile_count;  // this team's share of those

    DEVICE Work(const Cache& cache, u32 token, u32 kv_head, u32 team)
        : cache(cache), segment(cache.segments[cache.token_segments[token]]), kv_head(kv_head) {
        position = segment.position + token - segment.first_token;
        first_visible = cache.first_visible(position);
        first_paged = min(max(first_visible, cache.has_sinks() ? SINK_TOKENS : 0), own_start());

        const u32 all_tiles = own_start() / RUN - first_paged / RUN, all_teams = teams() * gridDim.x - open_teams();
        const auto tiles_before = [&](u32 index) {
            return all_tiles / all_teams * index + all_tiles % all_teams * index / all_teams;
        };
        const u32 index = blockIdx.x * teams() + team;
        first_tile = first_paged / RUN + tiles_before(index);
        tile_count = team < paged_teams() ? tiles_before(index + 1) - tiles_before(index) : 0;
    }

    DEVICE u32 own_start() const { return segment.page_index() * PAGE_TOKENS; }
    DEVICE u32 page_of(u32 index) const { return cache.page_table(segment)[RUN * (first_tile + index) / PAGE_TOKENS]; }

    DEVICE const u8* in_page(u32 side, u32 page) const {
        const Pages pages = cache.pages(side);
        return head_in_page(pages, pages.codec.coding, page, kv_head);
    }

    DEVICE Tile paged_tile(u32 index, u32 page) const {
        const u32 start = RUN * (first_tile + index), first = max(first_paged, start) - start;
        return {in_page(KEYS, page), in_page(VALUES, page), start % PAGE_TOKENS / RUN, first, RUN};
    }

    // Its keys are null if none of it is visible.
    DEVICE Tile open_tile(u32 index) const {
        const bool is_sinks = index + 1 == OPEN_TILES;
        const u32 sinks = cache.has_sinks() && own_start() != 0 ? SINK_TOKENS : 0;
        const u32 start = is_sinks ? 0 : own_start() + RUN * index;
        const u32 first = max(first_visible, start), end = is_sinks ? sinks : min(position + 1, start + RUN);
        if (first >= end) return {};
        const auto rows = [&](u32 side) -> const u8* {
            const Pages pages = cache.pages(side);
            if (pages.codec.coding.family != SEALED)
                return in_page(side, cache.page_table(segment)[start / PAGE_TOKENS]);
            if (is_sinks) return cache.sinks_slot(segment) + pages.sink_row(kv_head, 0);
            return cache.open_slot(segment) + pages.open_row(kv_head, 0);
        };
        return {rows(KEYS), rows(VALUES), is_sinks ? 0 : index, first - start, end - start};
    }
};
