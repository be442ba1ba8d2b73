// Attention for many tokens of a sequence, where the time is that of the products. It is compiled
// for two sizes of `COLUMNS`, the most columns of the values that a block sums.
//
// The grid is `[blocks of 128 queries][KV heads x parts of the values][listed segments x splits]`.
// Four warps produce tiles into a ring of panels. Two groups of four consume them, each for 64
// queries, and drift apart so that one's softmax runs beside the other's products.
#include <attention/prefill_panels.cuh>
#include <attention/prefill_queries.cuh>
#include <handover.cuh>

constexpr u32 GROUP = 4 * WARP;
constexpr u32 CONSUMERS = 2;
constexpr u32 BLOCK_QUERIES = 64 * CONSUMERS;
constexpr u32 PRODUCER_BARRIER = 1;
constexpr u32 MOST_STAGES = 4;

// The stages of panels in shared memory, as a producer or a consumer goes round them.
struct Ring {
    u32 stage = 0, round = 0;

    static DEVICE u32 stages() { return CONSTANT(stages); }
    static DEVICE u32 key_bytes() { return 4 * CONSTANT(key_strips) * PLANE_BYTES<TILE>; }
    static DEVICE u32 stage_bytes() { return key_bytes() + TILE / 8 * PLANE_BYTES<COLUMNS>; }
    static DEVICE u8* start() { return shared_memory() + LevelTable::bytes(); }
    static DEVICE Handover* handovers() { return (Handover*)(start() + stages() * stage_bytes()); }
    static DEVICE u8* end() { return (u8*)(handovers() + MOST_STAGES); }
    // The stage's panels, from the start of one of the tile's two runs.
    DEVICE u8* keys(u32 run = 0) const { return start() + stage * stage_bytes() + 16 * RUN * run; }
    DEVICE u8* values(u32 run = 0) const { return keys() + key_bytes() + RUN / 8 * PLANE_BYTES<COLUMNS> * run; }

    // The block does this, before a barrier.
    static DEVICE void prepare() {
        if (threadIdx.x < stages()) handovers()[threadIdx.x].prepare(GROUP, CONSUMERS * GROUP);
    }

    DEVICE void advance() {
        if (++stage == stages()) stage = 0, round++;
    }

    DEVICE void wait_until_free() const { handovers()[stage].begin_writing(round); }

    DEVICE void hand_over() {
        publish_panel();
        handovers()[stage].end_writing();
        advance();
    }

    DEVICE void wait_until_full() const { handovers()[stage].begin_reading(round); }

    DEVICE void give_back() {
        handovers()[stage].end_reading();
        advance();
    }
};

DEVICE void produce(const Prefill& p, const Segment& segment, const Tiles<TILE>& tiles, u32 kv_head, u32 first_strip) {
    const Cache& cache = p.cache;
    const Pages key_pages = cache.pages(KEYS), value_pages = cache.pages(VALUES);
    const Coding key_coding = key_pages.codec.coding, value_coding = value_pages.codec.coding;
    const bool has_means = key_coding.family == SEALED || value_coding.family == SEALED;
    const u32* page_table = cache.page_table(segment);
    u32* scale_pairs = (u32*)Ring::end() + WARP * producer();
    const Means means = {(u16*)(Ring::end() + 4 * GROUP),
                         key_coding.family == SEALED ? key_pages.stride : value_pages.stride};
    float* scratch = (float*)means.of_page(2, 0) + producer() * MEAN_PAGES / PRODUCERS * means.stride;
    Ring ring;

    KeyProducer keys(key_pages, key_coding, kv_head);
    ValueProducer<COLUMNS> values(value_pages, value_coding, kv_head, first_strip);
    const auto page_of = [&](u32 index) {
        return page_table[TILE * (tiles.first_tile + min(index, tiles.paged_count - 1)) / PAGE_TOKENS];
    };
    u32 page = 0, next_page = 0;
    if (tiles.paged_count != 0) {
        page = page_of(0), next_page = page_of(1);
        keys.fetch(key_pages.page(page), tiles.start(0) % PAGE_TOKENS),
            values.fetch(value_pages.page(page), tiles.start(0) % PAGE_TOKENS);
    }
    ROLLED for (u32 index = 0; index < tiles.paged_count; index++) {
        const u32 start = TILE * (tiles.first_tile + index), page_index = start / PAGE_TOKENS,
                  row = start % PAGE_TOKENS;
        const u32 later_page = page_of(index + 2);
        if (has_means && (index == 0 || start % (MEAN_PAGES * PAGE_TOKENS) == 0)) {
            const u32 first = page_index / MEAN_PAGES * MEAN_PAGES;
            barrier_wait(PRODUCER_BARRIER, GROUP);
            if (key_coding.family == SEALED)
                means.fill(cache, segment, kv_head, KEYS, first, page_index, segment.page_index(), scratch);
            if (value_coding.family == SEALED)
                means.fill(cache, segment, kv_head, VALUES, first, page_index, segment.page_index(), scratch);
            barrier_wait(PRODUCER_BARRIER, GROUP);
        }
        // Handing over waits for all loads, so the next tile's start first. After the last tile, they
        // fetch part of its page again, for nothing.
        const auto held_keys = keys;
        const auto held_values = values;
        keys.fetch(key_pages.page(next_page), row ^ TILE), values.fetch(value_pages.page(next_page), row ^ TILE);
        ring.wait_until_free();
        held_keys.expand<TILE>(head_in_page(key_pages, key_coding, page, kv_head), row, means.of_page(KEYS, page_index),
                               {ring.keys(0), ring.keys(1)});
        held_values.expand(head_in_page(value_pages, value_coding, page, kv_head), row,
                           means.of_page(VALUES, page_index), scale_pairs, {ring.values(0), ring.values(1)});
        ring.hand_over();
        page = next_page, next_page = later_page;
    }

    KeyProducer open_keys(key_pages, open_coding(key_coding), kv_head);
    ValueProducer<COLUMNS> open_values(value_pages, open_coding(value_coding), kv_head, first_strip);
    const u8* slot = p.inputs.slots + u64(blockIdx.z / p.splits) * cache.slot_bytes();
    ROLLED for (u32 index = tiles.paged_count; index < tiles.count; index++) {
        const u32 start = tiles.start(index), row = start % PAGE_TOKENS;
        const auto rows = [&](const Pages& pages, Coding coding) -> const u8* {
            if (coding.family != SEALED) return head_in_page(pages, coding, page_table[start / PAGE_TOKENS], kv_head);
            return slot + pages.sink_row(kv_head, tiles.is_sinks(index) ? 0 : SINK_TOKENS);
        };
        const u8 *key_rows = rows(key_pages, key_coding), *value_rows = rows(value_pages, value_coding);
        open_keys.fetch(key_rows, row), open_values.fetch(value_rows, row);
        ring.wait_until_free();
        open_keys.expand<TILE>(key_rows, row, nullptr, {ring.keys(0), ring.keys(1)});
        open_values.expand(value_rows, row, nullptr, scale_pairs, {ring.values(0), ring.values(1)});
        ring.hand_over();
    }
}

DEVICE void consume(const SegmentQueries& queries, const Tiles<TILE>& tiles, u32 first_strip) {
    const Prefill& p = queries.p;
    const Cache& cache = p.cache;
    const u32 key_strips = CONSTANT(key_strips);
    const u32 first_query = BLOCK_QUERIES * blockIdx.x + 16 * warp();
    // What every query of the warp sees needs no mask.
    const u32 all_see_from = cache.first_visible(queries.position(first_query + 15));
    const u32 all_see_to = queries.position(first_query) + 1;

    uint4 operands[2 * MAX_KEY_STRIPS];
    const u32 *upper = (const u32*)queries.row(first_query + quad()) + in_quad(),
              *lower = (const u32*)queries.row(first_query + quad() + 8) + in_quad();
    UNROLL for (u32 step = 0; step < 2 * MAX_KEY_STRIPS; step++) {
        if (step < 2 * key_strips)
            operands[step] = {upper[8 * step], lower[8 * step], upper[8 * step + 4], lower[8 * step + 4]};
    }
    Sums<COLUMNS> sums;
    sums.clear();
    Softmax softmax;
    Ring ring;

    ROLLED for (u32 index = 0; index < tiles.count; index++) {
        Sums<TILE> scores;
        UNROLL for (u32 step = 0; step < 2 * MAX_KEY_STRIPS; step++) {
            if (step < 2 * key_strips) keep_operand(operands[step], p.zero);
        }
        ring.wait_until_full();
        scores.begin(operands);
        scores.multiply<false>(operands[0], ring.keys(), 0);
        UNROLL for (u32 step = 1; step < 2 * MAX_KEY_STRIPS; step++) {
            if (step < 2 * key_strips) scores.multiply(operands[step], ring.keys(), step);
        }
        scores.end();
        const u32 start = tiles.start(index);
        const u32 first = index < tiles.paged_count ? tiles.first_paged : 0,
                  end = tiles.is_sinks(index) ? SINK_TOKENS : start + TILE;
        scores.wait();

        if (start < max(first, all_see_from) || start + TILE > min(end, all_see_to)) {
            UNROLL for (u32 half = 0; half < 2; half++) {
                const u32 position = queries.position(first_query + quad() + 8 * half);
                mask_scores(scores, half, max(first, cache.first_visible(position)) - start,
                            min(end, position + 1) - start);
            }
        }
        Weights<TILE> weights;
        softmax.weigh(index == 0, scores, {1.0f, 1.0f}, weights, &sums, 1);

        sums.begin(weights.steps);
        weights.add_values(ring.values(), sums);
        sums.end();
        sums.wait();
        ring.give_back();
    }
    start_next_kernel();

    const u32 width = cache.pages(VALUES).width();
    UNROLL for (u32 half = 0; half < 2; half++) {
        const u32 query = first_query + quad() + 8 * half;
        const float total = warp_sum<1, 4>(softmax.totals[half]);
        if (query >= queries.count()) continue;
        const u64 partial = queries.partial(query);
        if (in_quad() == 0 && first_strip == 0) p.partials.totals[partial] = {softmax.highest[half], total};
        UNROLL for (u32 i = 0; i < COLUMNS / 4; i += 2) {
            const u32 column = STRIP * first_strip + 4 * i + 2 * in_quad();
            if (column < width)
                store(p.partials.sums + partial * width + column,
                      float2{own_sum(sums, i, half), own_sum(sums, i + 1, half)});
        }
    }
}

KERNEL(prefill, Prefill) {
    const Cache& cache = p.cache;
    const Segment segment = cache.segments[p.inputs.segments[blockIdx.z / p.splits]];
    const u32 first_query = BLOCK_QUERIES * blockIdx.x, query_count = segment.len * cache.group();
    const u32 parts = gridDim.y / cache.kv_heads(), kv_head = blockIdx.y / parts,
              first_strip = blockIdx.y % parts * (COLUMNS / STRIP);
    LevelTable::fill(cache.pages(KEYS).codec, KEYS, false);
    LevelTable::fill(cache.pages(VALUES).codec, VALUES, false);
    Ring::prepare();
    __syncthreads();
    wait_for_inputs();
    if (first_query >= query_count) return;

    const u32 last_query = min(first_query + BLOCK_QUERIES, query_count) - 1;
    const Tiles<TILE> tiles(p, segment, blockIdx.z % p.splits, segment.position + DIVIDED(first_query, group),
                            segment.position + DIVIDED(last_query, group));
    // The shuffle shows the compiler that a warp goes one way.
    if (__shfl_sync(ALL_LANES, warp() / 4, 0) == CONSUMERS) {
#if HOPPER
        if (CONSTANT(key_strips) > 4) lower_registers<88>();
#endif
        produce(p, segment, tiles, kv_head, first_strip);
    } else {
#if HOPPER
        if (CONSTANT(key_strips) > 4) raise_registers<208>();
#endif
        consume({p, segment, kv_head, blockIdx.z / p.splits, blockIdx.z % p.splits}, tiles, first_strip);
    }
}
