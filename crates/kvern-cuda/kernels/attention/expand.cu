// Expands a round of a sequence's pages into panels: see `expanded.cuh`. Keys are relative to the
// centre of the first listed segment.
//
// The grid is `[the round's pages, and in the first round the listed segments][KV heads][shares x sides]`, with
// the four warps of `prefill_panels.cuh`.
#include <attention/expanded.cuh>
#include <attention/prefill_panels.cuh>

struct Expand {
    Expanded expanded;
    u32 segment_count, padding;
};

// Shared memory, after the level table.
struct Shared {
    u32 scale_pairs[PRODUCERS][WARP];
    u16 means[2 * MEAN_PAGES * COLUMNS];
    float scratch[PRODUCERS][MEAN_PAGES / PRODUCERS * COLUMNS];
};

DEVICE u32 first_column() { return SHARES == 1 ? 0 : blockIdx.z / 2 * SHARE_COLUMNS; }

// The block's share of one side of a page. Its codes are all fetched first, so that they arrive while the mean is
// rotated.
template <u32 SIDE> struct PageCodes;

template <> struct PageCodes<KEYS> {
    KeyProducer tiles[PAGE_TOKENS / TILE];

    // `rows` is what `head_in_page` gives, or a slot's rows.
    DEVICE PageCodes(const Pages& pages, Coding coding, const u8* rows)
        : tiles{{pages, coding, blockIdx.y, first_column() / STRIP},
                {pages, coding, blockIdx.y, first_column() / STRIP}} {
        UNROLL for (u32 row = 0; row < PAGE_TOKENS; row += TILE) tiles[row / TILE].fetch(rows, row);
    }

    static DEVICE u8* run(u8* panels, u32 row) {
        return panels + row / POSITIONS * PANEL_BYTES + 16 * (row % POSITIONS);
    }

    DEVICE void expand(const u8* rows, const u16* mean, Shared&, u8* panels) const {
        UNROLL for (u32 row = 0; row < PAGE_TOKENS; row += TILE) tiles[row / TILE].expand<POSITIONS>(
            rows, row, mean, {run(panels, row), run(panels, row + RUN)});
    }

    // See `ByteKeys`.
    DEVICE void expand_to_bytes(const Means& means, u8* panels) const {
        UNROLL for (u32 row = 0; row < PAGE_TOKENS; row += TILE) {
            const KeyProducer& tile = tiles[row / TILE];
            u8* levels = panels + ByteKeys::LEVELS;
            tile.expand_to_bytes<POSITIONS>({run(levels, row), run(levels, row + RUN)});
            // Every warp has the same scales.
            if (first_column() != 0 || producer() != row / TILE) continue;
            UNROLL for (u32 n = 0; n < 2; n++) {
                const u32 own_row = row + RUN * n + lane();
                float* scales = (float*)(panels + own_row / POSITIONS * PANEL_BYTES + ByteKeys::SCALES);
                scales[own_row % POSITIONS / 16 * 16 + own_row % 4 * 4 + own_row / 4 % 4] =
                    tile.scales[0].stored[n] * tile.scales[0].unit;
            }
        }
        UNROLL for (u32 first = 0; first < SHARE_COLUMNS; first += PRODUCERS * WARP) {
            const u32 index = first_column() + first + threadIdx.x, plane = index / MEAN_PAGES;
            const uint4 octet = load<uint4>(means.of_page(KEYS, index % MEAN_PAGES) + 8 * plane);
            UNROLL for (u32 panel = 0; panel < PAGE_PANELS; panel++)
                store(panels + panel * PANEL_BYTES + ByteKeys::MEANS + 16 * index, octet);
        }
    }
};

template <> struct PageCodes<VALUES> {
    // By part, of which there may be two.
    ValueProducer<PART_COLUMNS> tiles[2][PAGE_TOKENS / TILE];

    static DEVICE ValueProducer<PART_COLUMNS> of_part(const Pages& pages, Coding coding, u32 part) {
        return {pages, coding, blockIdx.y, (first_column() + part * PART_COLUMNS) / STRIP};
    }

    DEVICE PageCodes(const Pages& pages, Coding coding, const u8* rows)
        : tiles{{of_part(pages, coding, 0), of_part(pages, coding, 0)},
                {of_part(pages, coding, 1), of_part(pages, coding, 1)}} {
        UNROLL for (u32 part = 0; part < SHARE_PARTS; part++) {
            UNROLL for (u32 row = 0; row < PAGE_TOKENS; row += TILE) tiles[part][row / TILE].fetch(rows, row);
        }
    }

    DEVICE void expand(const u8* rows, const u16* mean, Shared& shared, u8* panels) const {
        UNROLL for (u32 part = 0; part < SHARE_PARTS; part++) {
            const auto run = [&](u32 row) {
                return panels + row / POSITIONS * PANEL_BYTES + (first_column() / PART_COLUMNS + part) * PART_BYTES +
                       row % POSITIONS / 8 * PLANE_BYTES<PART_COLUMNS>;
            };
            UNROLL for (u32 row = 0; row < PAGE_TOKENS; row += TILE) tiles[part][row / TILE].expand(
                rows, row, mean, shared.scale_pairs[producer()], {run(row), run(row + RUN)});
        }
    }
};

// A sealed first page has no codes for the sinks, so their exact rows take those places in its panel.
template <u32 SIDE> DEVICE void insert_sinks(const u16* sinks, u8* panel) {
    ROLLED for (u32 i = threadIdx.x; i < SINK_TOKENS * SHARE_COLUMNS; i += PRODUCERS * WARP) {
        const u32 row = i / SHARE_COLUMNS, place = paired_order(row), column = first_column() + i % SHARE_COLUMNS;
        const u32 offset = SIDE == KEYS ? column / 8 * PLANE_BYTES<POSITIONS> + 16 * place + 2 * (column % 8)
                                        : column / PART_COLUMNS * PART_BYTES + 16 * (column % PART_COLUMNS) + 2 * place;
        store(panel + offset, sinks[row * COLUMNS + column]);
    }
}

template <u32 SIDE> DEVICE void expand_side(const Expand& given) {
    const Expanded& p = given.expanded;
    const Cache& cache = p.prefill.cache;
    const Pages pages = cache.pages(SIDE);
    const Coding coding = pages.codec.coding;
    const u32 kv_head = blockIdx.y;
    const bool is_own = blockIdx.x >= p.round_pages, is_sealed = coding.family == SEALED;
    const Segment last = p.segment(given.segment_count - 1);
    if (!is_own && blockIdx.x >= p.pages_before(last)) return wait_for_inputs();

    const u32 listed = is_own ? blockIdx.x - p.round_pages : 0;
    const Segment segment = p.segment(listed);
    const u32 page_index = is_own ? segment.page_index() : p.first_page + blockIdx.x;
    const u8* rows = head_in_page(pages, coding, cache.page_table(segment)[page_index], kv_head);
    const u8* slot = p.prefill.inputs.slots + u64(listed) * cache.slot_bytes();
    u8* panels = p.of_page(blockIdx.x, kv_head, SIDE);
    Shared& shared = *(Shared*)(shared_memory() + LevelTable::bytes());
    wait_for_inputs();
    if (is_own && is_sealed) {
        rows = slot + pages.open_row(kv_head, 0);
        return PageCodes<SIDE>(pages, open_coding(coding), rows).expand(rows, nullptr, shared, panels);
    }

    const PageCodes<SIDE> codes(pages, coding, rows);
    LevelTable::fill(pages.codec, SIDE, false);
    const Means means = {shared.means, COLUMNS};
    const bool has_bytes = SIDE == KEYS && ByteKeys::are_in(page_index);
    if (is_sealed) {
        means.fill(cache, segment, kv_head, SIDE, page_index / MEAN_PAGES * MEAN_PAGES, page_index,
                   has_bytes ? last.page_index() : page_index + 1, shared.scratch[producer()]);
    }
    __syncthreads();
    if constexpr (SIDE == KEYS) {
        if (has_bytes) return codes.expand_to_bytes(means, panels);
    }
    codes.expand(rows, means.of_page(SIDE, page_index), shared, panels);
    if (!is_sealed || page_index != 0) return;
    __syncthreads();
    insert_sinks<SIDE>((const u16*)(slot + pages.sink_row(kv_head, 0)), panels);
}

KERNEL(expand, Expand) {
    start_next_kernel();
    if (blockIdx.z % 2 == KEYS) expand_side<KEYS>(p);
    else expand_side<VALUES>(p);
}
