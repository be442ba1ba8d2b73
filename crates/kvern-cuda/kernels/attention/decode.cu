// Attention for a few tokens of each sequence, where the time is that of reading the cache.
//
// A *pass* over the cache takes `SETS` sets of a KV head's queries. The grid is `[splits][passes side by
// side x KV heads][listed segments]`, and with two sets a block goes on to further passes, which is quicker
// than a new block's start. It joins the results of its teams (`decode_work.cuh`), and `merge.cu` those of
// the splits, if there are several.
#include <attention/decode_join.cuh>
#include <attention/decode_queries.cuh>

// Asks for a tile's rows, where they are not coded.
DEVICE void prefetch_open_rows(const Pages& pages, const u8* rows, u32 run) {
    const u32 bytes = RUN * pages.stride * (open_coding(pages.codec.coding).bits / 8);
    if (rows && pages.codec.coding.family != BLOCKS && lane() == 0) prefetch_range(rows + run * bytes, bytes);
}

// Brings a tile of a slot's rows on into the L1 cache, by loading a word of each 32-byte sector at once. The
// tile's own loads go in several rounds, and each round is slow while the next product fetches its weights.
struct WarmedRows {
    // Wider rows would not stay there.
    static constexpr u32 MOST_COLUMNS = 128;
    static constexpr u32 SECTOR_BYTES = 32, LOADS = 2 * RUN * MOST_COLUMNS / (SECTOR_BYTES * WARP);
    u32 words[LOADS] = {};

    DEVICE void fetch(const Pages& pages, const u8* rows, u32 run) {
        const u32 bytes = 2 * RUN * pages.stride;
        if (!rows || pages.codec.coding.family != SEALED || pages.stride > MOST_COLUMNS) return;
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            if (SECTOR_BYTES * WARP * i < bytes)
                words[i] = load<u32>(rows + run * bytes + SECTOR_BYTES * (WARP * i + lane()));
        }
    }

    DEVICE u32 joined() const {
        u32 all = 0;
        UNROLL for (u32 i = 0; i < LOADS; i++) all |= words[i];
        return all;
    }
};

// `listed` is where the segment's tokens start in their list.
DEVICE void attend(const Decode& p, const Segment& segment, u32 listed, u32 kv_head, const Pass& pass,
                   bool is_first_pass) {
    const Cache& cache = p.cache;
    const Pages keys = cache.pages(KEYS), values = cache.pages(VALUES);
    const auto head_of = [&](u32 query) { return kv_head * cache.group() + pass.head(query); };
    const auto row_of = [&](u32 query) {
        return (u64(segment.first_token + pass.token(query)) * cache.heads() + head_of(query)) * cache.head_size();
    };
    const auto store_partial = [&](u32 query, float2 totals, const float* sums) {
        const u64 partial = (u64(listed + pass.token(query)) * cache.heads() + head_of(query)) * gridDim.x + blockIdx.x;
        if (lane() == 0) p.partials.totals[partial] = totals;
        for (u32 i = 4 * lane(); i < values.width(); i += CHUNK) {
            store(p.partials.sums + partial * values.width() + i, sums ? load<float4>(sums + i) : float4{});
        }
    };

    const u32 own_warp = uniform_warp(), team = DIVIDED(own_warp, parts), part = REMAINDER(own_warp, parts);
    // Parts overlap where they do not divide the strips.
    const u32 part_strips = CONSTANT(part_strips), first_strip = min(part * part_strips, values.strips - part_strips);
    const Work work(pass, segment, kv_head, team, p.splits_as_alone);
    if (blockIdx.x >= work.splits) {
        wait_for_inputs();
        ROLLED for (u32 query = own_warp; query < pass.count; query += warps())
            store_partial(query, {LOWEST_SCORE, 0.0f}, nullptr);
        return;
    }
    const u32 paged_teams = work.paged_teams();
    const Shared shared(p, own_warp);
    const auto readers = [&](Coding key_coding, Coding value_coding) {
        return Readers{{keys, key_coding, kv_head, 0, keys.strips, shared.buffers[KEYS]},
                       {values, value_coding, kv_head, first_strip, part_strips, shared.buffers[VALUES]}};
    };
    const Readers paged = readers(keys.codec.coding, values.codec.coding);
    const auto query_of = [&](u32 query) { return p.queries + row_of(query); };

    // A later pass asks for its queries first, or they would queue behind its tiles.
    QueryRows rows = {};
    if (!is_first_pass) rows.fetch(query_of, own_warp, pass.count);
    RotationSlice slice;
    if (CONSTANT(rotates_together) && own_warp < RotationSlice::WARPS) slice.fetch(keys.codec.rotation);
    if (p.has_fresh_pages) wait_for_inputs();
    if (work.tile_count != 0) {
        paged.start(work.paged_tile(0, work.page_of(0)));
    } else if (team >= paged_teams) {
        const Tile tile = work.open_tile(team - paged_teams);
        prefetch_open_rows(keys, tile.keys, tile.run), prefetch_open_rows(values, tile.values, tile.run);
    }
    if (is_first_pass || CONSTANT(sums_offset) == 0) {
        LevelTable::fill(keys.codec, KEYS, false);
        LevelTable::fill(values.codec, VALUES, true);
    }
    wait_for_inputs();
    start_next_kernel();
    if (is_first_pass) rows.fetch(query_of, own_warp, pass.count);
    WarmedRows warmed[2];
    if (team >= paged_teams) {
        const Tile tile = work.open_tile(team - paged_teams);
        warmed[KEYS].fetch(keys, tile.keys, tile.run), warmed[VALUES].fetch(values, tile.values, tile.run);
    }
    if (CONSTANT(rotates_together)) prepare_queries(cache, query_of, pass.count, kv_head, own_warp, shared, slice);
    else prepare_queries(cache, query_of, pass.count, kv_head, own_warp, shared, rows);
    __syncthreads();

    if (gridDim.x == 1) values.codec.rotation.prefetch(true);
    Attention attention(pass);
    if (team < paged_teams) {
        const auto page_of = [&](u32 index) { return work.page_of(index); };
        const auto tile_of = [&](u32 index, u32 page) { return work.paged_tile(index, page); };
        attention.run(paged, page_of, tile_of, work.tile_count, shared.queries, shared.scratch);
    } else {
        // The compiler would drop loads that nothing uses.
        store(shared.scratch + lane(), warmed[KEYS].joined() | warmed[VALUES].joined());
        const Readers open = readers(open_coding(keys.codec.coding), open_coding(values.codec.coding));
        ROLLED for (u32 index = team - paged_teams; index < OPEN_TILES; index += open_teams()) {
            const Tile tile = work.open_tile(index);
            if (!tile.keys) continue;
            open.start(tile);
            attention.run(
                open, [](u32) { return 0u; }, [&](u32, u32) { return tile; }, 1, shared.queries, shared.scratch);
        }
    }
    values.codec.rotation.wait_for_matrix();
    // Code that runs only once is slow to fetch, so the sets share theirs.
    ROLLED for (u32 set = 0; set < SETS; set++) {
        if (set * QUERIES >= pass.count) break;
        const u32 in_set = min(QUERIES, pass.count - set * QUERIES);
        __syncthreads();
        // An index that the compiler does not know would move the sums to memory.
        UNROLL for (u32 known = 0; known < SETS; known++) {
            if (set == known) hand_in(attention, known, shared, team, part, first_strip, in_set);
        }
        __syncthreads();
        ROLLED for (u32 own = own_warp; own < in_set; own += warps()) {
            __syncwarp();
            const u32 query = set * QUERIES + own;
            const float2 joined = join_teams(values, shared, own, in_set, paged_teams);
            if (gridDim.x > 1) {
                store_partial(query, joined, shared.scratch);
                continue;
            }
            const float learned = p.learned_logits ? learned_weight(p.learned_logits[head_of(query)], joined.x) : 0.0f;
            store_output(cache, shared.scratch, joined.y + learned, kv_head, p.output + row_of(query));
        }
    }
}

KERNEL(decode, Decode) {
    const Cache& cache = p.cache;
    const u32 listed = p.starts[blockIdx.z], kv_head = REMAINDER(blockIdx.y, kv_heads);
    // Each of these loads waits for the last, so a step without a prompt spares itself three waits.
    const Segment segment = cache.segments[p.lists_all ? blockIdx.z : cache.token_segments[p.tokens[listed]]];
    const u32 start = p.first_query + DIVIDED(blockIdx.y, kv_heads) * SETS * QUERIES;
    const u32 end = min(p.end_query, segment.len * cache.group());
    if (start >= end) return wait_for_inputs();
    ROLLED for (u32 first = start;;) {
        const Pass pass = {cache, segment.position, first, min(SETS * QUERIES, end - first)};
        attend(p, segment, listed, kv_head, pass, first == start);
        first += DIVIDED(gridDim.y, kv_heads) * SETS * QUERIES;
        if (SETS != 2 || first >= end) return;
        __syncthreads();
    }
}
