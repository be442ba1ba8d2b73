// Attention for a few tokens of each sequence, where the time is that of reading the cache.
//
// A *pass* over the cache takes `SETS` sets of a KV head's queries. The grid is `[splits][passes side by
// side x KV heads][listed segments]`, and with two sets a block goes on to further passes, which is quicker
// than a new block's start. It joins the results of its teams (`decode_work.cuh`), and `merge.cu` those of
// the splits, if there are several.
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

constexpr u32 MOST_TEAMS = 16;

// Of the teams' sums, padded so that a quad's queries meet in no bank.
DEVICE u32 sums_pitch() { return STRIP * CONSTANT(value_strips) + 4; }

// Shared memory, as one warp sees it. The level table comes first.
struct Shared {
    u8* buffers[2];    // this warp's, by side
    float* team_sums;  // [teams][queries][sums_pitch]: at the end, in place of the buffers, and if need be the table
    Queries queries;
    float2* totals;  // [teams][QUERIES]: the highest score, and the sum of weights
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

// A warp's next two queries, on their way from memory. `row_of` finds one of the block's `count`.
struct QueryRows {
    QueryRow first, second;

    template <class RowOf> DEVICE void fetch(RowOf row_of, u32 query, u32 count) {
        if (query < count) first.fetch(row_of(query));
        if (query + warps() < count) second.fetch(row_of(query + warps()));
    }

    template <class RowOf> DEVICE void advance(RowOf row_of, u32 query, u32 count) {
        first = second;
        if (query + 2 * warps() < count) second.fetch(row_of(query + 2 * warps()));
    }
};

// The block prepares its queries, a warp for each.
template <class RowOf>
DEVICE void prepare_queries(const Cache& cache, RowOf row_of, u32 count, u32 kv_head, u32 own_warp,
                            const Shared& shared, QueryRows rows) {
    const Pages keys = cache.pages(KEYS);
    const u32 family = keys.codec.coding.family;
    float* window = shared.scratch;
    ROLLED for (u32 query = own_warp; query < SETS * QUERIES; query += warps()) {
        const u32 start = Queries::start(query / QUERIES);
        const bool exists = query < count;
        if (exists) rows.first.place(cache, kv_head, window);
        rows.advance(row_of, query, count);
        __syncwarp();
        if (family != BLOCKS) store_query(window, query % QUERIES, shared.queries.plain + start, false, exists);
        if (family != DENSE && exists) keys.codec.rotation.apply(window, keys.width(), false);
        if (family != DENSE) store_query(window, query % QUERIES, shared.queries.rotated + start, true, exists);
        __syncwarp();
    }
}

// The same for keys with a dense rotation, where eight warps have fetched its slices.
template <class RowOf>
DEVICE void prepare_queries(const Cache& cache, RowOf row_of, u32 count, u32 kv_head, u32 own_warp,
                            const Shared& shared, const RotationSlice& slice) {
    const u32 width = cache.pages(KEYS).width();
    ROLLED for (u32 set = 0; set < SETS; set++) {
        const u32 first = set * QUERIES, in_set = min(QUERIES, count - min(count, first));
        float *windows = shared.windows, *rotated = windows + in_set * width;
        if (set > 0) __syncthreads();
        if (own_warp < in_set) load_query(cache, row_of(first + own_warp), kv_head, windows + own_warp * width);
        __syncthreads();
        if (own_warp < RotationSlice::WARPS) slice.apply(windows, rotated, in_set * width);
        __syncthreads();
        if (own_warp >= QUERIES) continue;
        store_query(rotated + own_warp * width, own_warp, shared.queries.rotated + Queries::start(set), true,
                    own_warp < in_set);
    }
}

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

// A warp leaves one set's results for `join_teams`. Strips that its part shares with the last are left to that.
DEVICE void hand_in(const Attention& attention, u32 set, const Shared& shared, u32 team, u32 part, u32 first_strip,
                    u32 query_count) {
    const u32 part_strips = CONSTANT(part_strips);
    UNROLL for (u32 q = 0; q < 2; q++) {
        const u32 query = 2 * in_quad() + q;
        const float total = warp_sum<4>(attention.totals[set][q]);
        if (query >= query_count) continue;
        if (quad() == 0 && part == 0) shared.totals[team * QUERIES + query] = {attention.highest[set][q], total};
        float* row = shared.team_sums + (team * query_count + query) * sums_pitch() + STRIP * first_strip + 4 * quad();
        UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
            if (strip >= part_strips || first_strip + strip < part * part_strips) continue;
            const float (&sums)[4][2] = attention.sums[set][strip];
            store(row + STRIP * strip, float4{sums[0][q], sums[1][q], sums[2][q], sums[3][q]});
        }
    }
}

// A warp joins the teams' sums for one query, into its scratch. Returns the highest score and the total.
DEVICE float2 join_teams(const Pages& values, const Shared& shared, u32 query, u32 query_count, u32 paged_teams) {
    const float2 own = lane() < teams() ? shared.totals[lane() * QUERIES + query] : float2{LOWEST_SCORE, 0.0f};
    const float highest = warp_max(own.x), weight = fast_exp2(own.x - highest);
    const u32 width = values.width();
    // Every team is read, with a weight of 0 where it is not wanted, so that no load waits for a branch.
    const auto add_teams = [&](float own_weight, bool starts) {
        ROLLED for (u32 start = 0; start < width; start += CHUNK) {
            const u32 column = min(start + 4 * lane(), width - 4);
            const bool is_inside = start + 4 * lane() < width;
            float joined[4], part[4];
            unpack(starts || !is_inside ? float4{} : load<float4>(shared.scratch + column), joined);
            UNROLL for (u32 team = 0; team < MOST_TEAMS; team++) {
                if (team >= teams()) continue;
                unpack(load<float4>(shared.team_sums + (team * query_count + query) * sums_pitch() + column), part);
                const float factor = __shfl_sync(ALL_LANES, own_weight, team);
                UNROLL for (u32 i = 0; i < 4; i++) joined[i] += factor * part[i];
            }
            if (is_inside) store(shared.scratch + column, pack(joined));
        }
    };
    // A slot's rows are not rotated, and the sums of sealed pages are.
    const bool has_unrotated = values.codec.coding.family == SEALED && paged_teams < teams();
    const bool is_unrotated = has_unrotated && lane() >= paged_teams;
    if (has_unrotated) {
        add_teams(is_unrotated ? weight : 0.0f, true);
        values.codec.rotation.apply(shared.scratch, width, false);
    }
    add_teams(is_unrotated ? 0.0f : weight, !has_unrotated);
    return {highest, warp_sum(__fmul_rn(weight, own.y))};
}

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
        if (set == 0) hand_in(attention, 0, shared, team, part, first_strip, in_set);
        else hand_in(attention, SETS - 1, shared, team, part, first_strip, in_set);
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
        if (SETS == 1 || first >= end) return;
        __syncthreads();
    }
}
