// Attention for many tokens of one sequence, over a round of its panels: see `expanded.cuh`. A later
// round goes on from the partial results of the last.
//
// The grid is `[blocks of queries][KV heads][listed segments x splits]`. Each group of four warps has
// 64 queries, as a panel in shared memory, and sums one share of their values' columns. On Hopper a last group
// only starts the copies.
#include <attention/expanded_scores.cuh>

// Hopper's two groups take turns at starting their products, so that each weighs its scores while the
// tensor cores work for the other.
struct Turns {
    u32 group;

    DEVICE void wait() const {
        if (HOPPER) barrier_wait(1 + group, 2 * GROUP);
    }

    DEVICE void pass() const {
        if (HOPPER) barrier_arrive(2 - group, 2 * GROUP);
    }
};

struct Attention {
    const SegmentQueries& queries;
    u32 first_query, share;  // of the warp
    Softmax softmax;
    Sums<PART_COLUMNS> sums[SHARE_PARTS];

    // Calls `visit(half, totals, the lane's first sum)` for those of its queries that exist.
    template <class Visit> DEVICE void for_each_partial(Visit visit) const {
        const Partials& partials = queries.p.partials;
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 query = first_query + quad() + 8 * half;
            const u64 partial = queries.partial(query);
            if (query < queries.count())
                visit(half, partials.totals[partial],
                      partials.sums + partial * COLUMNS + share * SHARE_COLUMNS + 2 * in_quad());
        }
    }

    DEVICE float& sum(u32 i, u32 half) { return own_sum(sums[i / (PART_COLUMNS / 4)], i % (PART_COLUMNS / 4), half); }

    DEVICE void resume() {
        for_each_partial([&](u32 half, float2 totals, const float* row) {
            softmax.highest[half] = totals.x, softmax.totals[half] = in_quad() == 0 ? totals.y : 0.0f;
            UNROLL for (u32 i = 0; i < SHARE_COLUMNS / 4; i += 2) {
                const float2 two = load<float2>(row + 4 * i);
                sum(i, half) = two.x, sum(i + 1, half) = two.y;
            }
        });
    }

    DEVICE void hand_in() {
        UNROLL for (float& total : softmax.totals) total = warp_sum<1, 4>(total);
        for_each_partial([&](u32 half, float2& totals, float* row) {
            if (in_quad() == 0 && share == 0) totals = {softmax.highest[half], softmax.totals[half]};
            UNROLL for (u32 i = 0; i < SHARE_COLUMNS / 4; i += 2)
                store(row + 4 * i, float2{sum(i, half), sum(i + 1, half)});
        });
    }

    DEVICE void start_values(Weights<POSITIONS>& weights, const u8* values) {
        sums[SHARE_PARTS - 1].pin_values();
        sums[0].begin(weights.steps);
        UNROLL for (u32 part = 0; part < SHARE_PARTS; part++)
            weights.add_values(values + (share * SHARE_PARTS + part) * PART_BYTES, sums[part]);
        sums[0].end();
    }

    DEVICE void end_values() { UNROLL for (u32 part = 0; part < SHARE_PARTS; part++) sums[part].wait(); }

    // For a tile of the segment's own page, which starts at `first_row`.
    DEVICE void mask(Sums<POSITIONS>& scores, u32 first_row) const {
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 row = queries.position(first_query + quad() + 8 * half) % PAGE_TOKENS;
            mask_scores(scores, half, 0, row + 1 - first_row);
        }
    }

    // Finds a tile's weights, and meanwhile adds the last tile's values with the weights that it had.
    template <bool IS_FIRST, class Scorer>
    DEVICE void advance(const Ring& ring, Turns turns, u32 index, Scorer scorer, Weights<POSITIONS>& weights) {
        const u32 number = IS_FIRST ? 0 : 2 * index - 1, paged_count = ring.tiles.paged_count;
        const u8* keys = ring.take(number);
        scorer.prepare(ring.tiles, index, keys);
        if (!IS_FIRST) turns.wait();
        scorer.start(keys);
        if (!IS_FIRST) start_values(weights, ring.take(number + 1)), turns.pass();
        scorer.template finish<IS_FIRST ? 0 : 1>();
        ring.give_back(number, Scorer::LANES_READ_PANEL);
        if (Scorer::TAKES_OWN_PAGE && index >= paged_count) mask(scorer.scores, POSITIONS * (index - paged_count));
        if (!IS_FIRST) end_values(), ring.give_back(number + 1);
        softmax.weigh(IS_FIRST, scorer.scores, scorer.units, weights, sums, SHARE_PARTS);
    }

    DEVICE void run(const Ring& ring, u8* query_panel, Turns turns) {
        const OwnTiles& tiles = ring.tiles;
        ByteQueries bytes(query_panel, share);
        Weights<POSITIONS> weights;
        const u32 zero = queries.p.zero;
        if (tiles.has_byte_keys(0)) advance<true>(ring, turns, 0, ByteScorer{bytes, zero}, weights);
        else advance<true>(ring, turns, 0, F16Scorer{query_panel}, weights);
        if (turns.group == 1) turns.pass();
        ROLLED for (u32 index = 1; index < tiles.count; index++) {
            if (tiles.has_byte_keys(index)) advance<false>(ring, turns, index, ByteScorer{bytes, zero}, weights);
            else advance<false>(ring, turns, index, F16Scorer{query_panel}, weights);
        }
        // The first group has been given one turn more than it has taken.
        if (turns.group == 0) turns.wait();
        start_values(weights, ring.take(2 * tiles.count - 1));
        end_values();
    }
};

KERNEL(expanded, Expanded) {
    // The later segments have the most to do, so they start first.
    const u32 job = gridDim.z - 1 - blockIdx.z, listed = job / p.prefill.splits;
    const Segment segment = p.segment(listed);
    const SegmentQueries queries = {p.prefill, segment, blockIdx.y, listed, job % p.prefill.splits};
    const u32 block_queries = GROUP_QUERIES * query_panels(), first_query = block_queries * blockIdx.x;
    const OwnTiles tiles(p, queries, first_query + block_queries - 1);
    const Ring ring = {tiles};
    wait_for_inputs();
    if (first_query >= queries.count() || (tiles.count == 0 && p.first_page != 0)) return;

    // The shuffle shows the compiler that a warp goes one way.
    const u32 group = __shfl_sync(ALL_LANES, warp() / 4, 0);
    const u32 share = group % SHARES, group_query = first_query + GROUP_QUERIES * (group / SHARES);
    u8* query_panel = Ring::end() + group / SHARES * QUERY_BYTES;
    if (group < groups()) {
        const u32 query = threadIdx.x % GROUP / 2;
        const u16* row = queries.row(group_query + query);
        UNROLL_8 for (u32 plane = 2 * share + threadIdx.x % 2; plane < COLUMNS / 8; plane += 2 * SHARES)
            store(query_panel + plane * PLANE_BYTES<GROUP_QUERIES> + 16 * query, load<uint4>(row + 8 * plane));
    }
    ring.prepare();
    publish_panel();
    __syncthreads();
#if HOPPER
    if (group == groups()) {
        lower_registers<24>();
        if (threadIdx.x % GROUP == 0) ring.copy_all();
        return;
    }
    raise_registers<240>();
#endif

    Attention attention = {queries, group_query + 16 * (warp() % 4), share};
    UNROLL for (u32 part = 0; part < SHARE_PARTS; part++) attention.sums[part].clear();
    if (p.first_page != 0) attention.resume();
    if (tiles.count != 0) attention.run(ring, query_panel, {group});
    start_next_kernel();
    attention.hand_in();
}
