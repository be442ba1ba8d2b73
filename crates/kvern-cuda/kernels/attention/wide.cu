// Prefill for heads so wide that a warp cannot hold its queries and their sums, as in `prefill.cu`.
//
// Here the roles are swapped: the queries and their weights are panels in shared memory, and the cache
// goes through registers. The grid is `[blocks of queries][KV heads][listed segments x splits]`. A block
// takes a page at a time. Its eight warps divide the positions to score them, and then the columns of
// the values to sum them.
#include <attention/prefill_work.cuh>
#include <attention/wide_reader.cuh>
#include <panel.cuh>

// A query is a head of a token, with a KV head's group of heads innermost.
constexpr u32 QUERIES = HOPPER ? 64 : 32;
constexpr u32 PLANE = PLANE_BYTES<QUERIES>;
// The units whose codes are on their way.
constexpr u32 AHEAD = 2;

// A lane has two rows of each product, for queries `2c` and `2c + 1` of every eight.
constexpr u32 OWN_QUERIES = QUERIES / 4;
DEVICE u32 own_query(u32 i) { return i / 2 * 8 + 2 * in_quad() + i % 2; }
DEVICE float& own_sum(Sums<QUERIES>& sums, u32 i, u32 half) { return sums.values[i / 2 * 4 + i % 2 + 2 * half]; }

// It follows the level table.
struct Shared {
    float highest[QUERIES], decays[QUERIES];
    float warp_highest[WARPS][QUERIES];

    static DEVICE u32 widest() { return STRIP * max(CONSTANT(key_strips), CONSTANT(value_strips)); }

    // In both panels, plane `j` of every four has pair `j` of each of four octets.
    DEVICE u8* queries() { return (u8*)(this + 1); }
    DEVICE u8* weights() { return queries() + 4 * CONSTANT(key_strips) * PLANE; }
    // Where means are rotated, between pages: `[warps][2][widest]`.
    DEVICE float* scratch() { return (float*)weights() + warp() * MEAN_PAGES / PRODUCERS * widest(); }
    DEVICE u16* means() { return (u16*)(weights() + max(PAGE_TOKENS / 8 * PLANE, 4 * 2 * MEAN_PAGES * widest())); }

    // Pages take turns with two sets of scales, so that one can be written while the other is read.
    DEVICE u32* scales(const Cache& cache, u32 index, u32 side) {
        const u32 of_keys = cache.pages(KEYS).scale_count(), of_both = of_keys + cache.pages(VALUES).scale_count();
        return (u32*)(means() + 2 * MEAN_PAGES * widest()) + (index % 2 * of_both + side * of_keys) * PAGE_TOKENS / 2;
    }
};

// The block's queries, and the positions that each sees.
struct Queries {
    const Cache& cache;
    const Segment& segment;
    u32 kv_head;

    static DEVICE u32 in_segment(u32 query) { return QUERIES * blockIdx.x + query; }
    DEVICE u32 count() const { return segment.len * cache.group(); }
    // Those past the end repeat the last token.
    DEVICE u32 token(u32 query) const { return DIVIDED(min(in_segment(query), count() - 1), group); }
    DEVICE u32 head(u32 query) const { return kv_head * cache.group() + cache.in_group(in_segment(query)); }
    DEVICE u32 position(u32 query) const { return segment.position + token(query); }

    DEVICE void fill_panel(const u16* aligned, u8* panel) const {
        const u32 strips = CONSTANT(key_strips), query = threadIdx.x % QUERIES;
        const u16* row =
            aligned + (u64(segment.first_token + token(query)) * cache.heads() + head(query)) * STRIP * strips;
        UNROLL_2 for (u32 strip = threadIdx.x / QUERIES; strip < strips; strip += WARPS * WARP / QUERIES) {
            u32 octets[4][4];
            UNROLL for (u32 c = 0; c < 4; c++) unpack(load<uint4>(row + STRIP * strip + 8 * c), octets[c]);
            UNROLL for (u32 j = 0; j < 4; j++) {
                store(panel + (4 * strip + j) * PLANE + 16 * query,
                      uint4{octets[0][j], octets[1][j], octets[2][j], octets[3][j]});
            }
        }
    }

    // Of the page from `start`, only the positions in `[first, end)` count, and only for queries that see them.
    DEVICE void mask(Sums<QUERIES>& scores, u32 start, u32 first, u32 end) const {
        if (start >= max(first, cache.first_visible(position(QUERIES - 1))) &&
            start + PAGE_TOKENS <= min(end, position(0) + 1))
            return;
        UNROLL for (u32 i = 0; i < OWN_QUERIES; i++) {
            const u32 own = position(own_query(i)), from = max(first, cache.first_visible(own)), to = min(end, own + 1);
            UNROLL for (u32 half = 0; half < 2; half++) {
                const u32 at = start + own_row() + 4 * half;
                if (at < from || at >= to) own_sum(scores, i, half) = MASKED;
            }
        }
    }
};

// The A operands of a unit: two steps of the summed axis for octets 0 and 1, and two for octets 2 and 3.
DEVICE void to_operands(const uint4 (&octets)[4], uint4 (&operands)[4]) {
    UNROLL for (u32 i = 0; i < 4; i += 2) {
        const uint4 upper = octets[i], lower = octets[i + 1];
        operands[i] = {upper.x, lower.x, upper.y, lower.y};
        operands[i + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
}

struct Attention {
    Shared& shared;
    Sums<QUERIES> sums[HELD_STRIPS][2];  // by turn, and for columns `4g` and `4g + 2` with the ones after them
    float totals[4] = {};                // the first two are of queries `2c` and `2c + 1` of the warp's eight

    static DEVICE u32 first_totalled() { return 8 * (warp() % (QUERIES / 8)); }

    // A unit is expanded while the tensor cores multiply the last.
    DEVICE void score(const KeyReader& keys, UnitCodes (&codes)[AHEAD], Sums<QUERIES>& scores) const {
        uint4 operands[2][4];
        UNROLL for (u32 unit = 0; unit < UNITS; unit++) {
            if (!keys.has_unit(unit)) break;
            uint4 octets[4];
            uint4(&own)[4] = operands[unit % 2];
            scores.wait<1>();
            keys.expand(unit, codes[unit % AHEAD], octets);
            if (unit + AHEAD < UNITS) keys.fetch(unit + AHEAD, codes[unit % AHEAD]);
            to_operands(octets, own);
            scores.begin(own);
            if (unit == 0) scores.multiply<false>(own[0], shared.queries(), 0);
            UNROLL for (u32 i = unit == 0; i < 4; i++) {
                if (2 * unit + i / 2 < CONSTANT(key_strips)) scores.multiply(own[i], shared.queries(), 4 * unit + i);
            }
            scores.end();
        }
    }

    // The block finds each query's highest score so far, and scales the sums to it.
    DEVICE void raise(Sums<QUERIES>& scores) {
        UNROLL for (u32 i = 0; i < OWN_QUERIES; i++) {
            const float highest = warp_max<4>(fmaxf(own_sum(scores, i, 0), own_sum(scores, i, 1)));
            if (quad() == 0) shared.warp_highest[warp()][own_query(i)] = highest;
        }
        __syncthreads();
        if (threadIdx.x < QUERIES) {
            float highest = shared.highest[threadIdx.x];
            UNROLL for (u32 other = 0; other < WARPS; other++) highest =
                fmaxf(highest, shared.warp_highest[other][threadIdx.x]);
            shared.decays[threadIdx.x] = fast_exp2(shared.highest[threadIdx.x] - highest);
            shared.highest[threadIdx.x] = highest;
        }
        __syncthreads();
        UNROLL for (u32 i = 0; i < OWN_QUERIES; i++) {
            const float decay = shared.decays[own_query(i)];
            UNROLL for (u32 n = 0; n < 4 * HELD_STRIPS; n++) {
                if (has_turn(n / 4)) own_sum(sums[n / 4][n / 2 % 2], i, n % 2) *= decay;
            }
        }
        UNROLL for (u32 i = 0; i < 2; i++) totals[i] *= shared.decays[first_totalled() + own_query(i)];
    }

    // The block turns its scores into the panel of weights.
    DEVICE void weigh(Sums<QUERIES>& scores) {
        // Weights may pass 1 by a little, which f16 has room for, so the sums are seldom scaled.
        constexpr float SLACK = 4.0f;
        float excess = 0.0f;
        UNROLL for (u32 i = 0; i < OWN_QUERIES; i++) {
            excess = fmaxf(excess, fmaxf(own_sum(scores, i, 0), own_sum(scores, i, 1)) - shared.highest[own_query(i)]);
        }
        if (__syncthreads_or(excess > SLACK)) raise(scores);

        u32 pairs[OWN_QUERIES];
        UNROLL for (u32 i = 0; i < OWN_QUERIES; i++) {
            const float highest = shared.highest[own_query(i)];
            const float a = fast_exp2(own_sum(scores, i, 0) - highest), b = fast_exp2(own_sum(scores, i, 1) - highest);
            pairs[i] = CONSTANT(value_is_bfloat) ? bf16_pair(a, b) : small_f16_pair(a, b);
        }
        u8* plane = shared.weights() + (2 * warp() + quad() / 4) * PLANE + 4 * (quad() % 4);
        UNROLL for (u32 i = 0; i < OWN_QUERIES; i++) store(plane + 16 * own_query(i), pairs[i]);
        publish_panel();
        __syncthreads();
    }

    // The totals are the product of the weights and rows of ones.
    DEVICE void add_totals() {
        const bool is_bfloat = CONSTANT(value_is_bfloat);
        const u32 one = is_bfloat ? bf16_pair(1.0f, 1.0f) : F16_ONES;
        const auto add = [&](u32 b0, u32 b1) {
            is_bfloat ? mma_bf16(totals, {one, 0, one, 0}, b0, b1) : mma_f16(totals, {one, 0, one, 0}, b0, b1);
        };
        UNROLL for (u32 plane = 0; plane < PAGE_TOKENS / 8; plane += 4) {
            const uint4 b =
                load_matrices(shared.weights() + (plane + lane() / 8) * PLANE + 16 * (first_totalled() + lane() % 8));
            add(b.x, b.y);
            add(b.z, b.w);
        }
    }

    DEVICE void add_values(const ValueReader& values, UnitCodes (&codes)[AHEAD]) {
        uint4 operands[2][4];
        UNROLL for (u32 unit = 0; unit < UNITS; unit++) {
            if (!values.has_unit(unit)) break;
            Sums<QUERIES>(&strip)[2] = sums[unit / values.RUNS];
            uint4 octets[4];
            uint4(&own)[4] = operands[unit % 2];
            strip[0].wait<1>();
            values.expand(unit, codes[unit % AHEAD], octets);
            values.fetch(unit + AHEAD, codes[unit % AHEAD]);
            to_operands(octets, own);
            strip[1].pin_values();
            strip[0].begin(own);
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 step = 2 * (unit % values.RUNS) + i % 2;
                if (CONSTANT(value_is_bfloat)) strip[i / 2].multiply<true, true>(own[i], shared.weights(), step);
                else strip[i / 2].multiply(own[i], shared.weights(), step);
            }
            strip[0].end();
        }
        UNROLL for (u32 n = 0; n < 2 * HELD_STRIPS; n++) {
            if (has_turn(n / 2)) sums[n / 2][n % 2].wait();
        }
    }

    // See `Queries::mask` for the last three.
    DEVICE void add_page(const KeyReader& keys, const ValueReader& values, const Queries& queries, u32 start, u32 first,
                         u32 end) {
        UnitCodes key_codes[AHEAD] = {}, value_codes[AHEAD] = {};
        UNROLL for (u32 unit = 0; unit < AHEAD; unit++) keys.fetch(unit, key_codes[unit]);
        if (uniform_warp() < PRODUCERS) keys.stage_scales();
        else values.stage_scales();
        __syncthreads();

        Sums<QUERIES> scores;
        score(keys, key_codes, scores);
        UNROLL for (u32 unit = 0; unit < AHEAD; unit++) values.fetch(unit, value_codes[unit]);
        scores.wait();
        queries.mask(scores, start, first, end);
        weigh(scores);
        add_totals();
        add_values(values, value_codes);
    }

    DEVICE void hand_in(const Prefill& p, const Queries& queries) {
        const u32 first_listed = p.first_listed[blockIdx.z / p.splits], width = STRIP * CONSTANT(value_strips);
        const auto exists = [&](u32 query) { return queries.in_segment(query) < queries.count(); };
        const auto partial = [&](u32 query) {
            const u64 row = u64(first_listed + queries.token(query)) * p.cache.heads() + queries.head(query);
            return row * p.splits + blockIdx.z % p.splits;
        };
        UNROLL for (u32 i = 0; i < 2; i++) {
            const u32 query = 8 * warp() + own_query(i);
            if (quad() == 0 && query < QUERIES && exists(query))
                p.partials.totals[partial(query)] = {shared.highest[query], totals[i]};
        }
        UNROLL for (u32 i = 0; i < OWN_QUERIES; i++) {
            if (!exists(own_query(i))) continue;
            float* row = p.partials.sums + partial(own_query(i)) * width + 4 * quad();
            UNROLL for (u32 turn = 0; turn < HELD_STRIPS; turn++) {
                if (!has_turn(turn) || own_strip(turn) != WARPS * turn + warp()) continue;
                Sums<QUERIES>(&strip)[2] = sums[turn];
                store(row + STRIP * own_strip(turn), float4{own_sum(strip[0], i, 0), own_sum(strip[0], i, 1),
                                                            own_sum(strip[1], i, 0), own_sum(strip[1], i, 1)});
            }
        }
    }
};

KERNEL(wide, Prefill) {
    const Cache& cache = p.cache;
    const Segment segment = cache.segments[p.inputs.segments[blockIdx.z / p.splits]];
    const Pages keys = cache.pages(KEYS), values = cache.pages(VALUES);
    const Coding key_coding = keys.codec.coding, value_coding = values.codec.coding;
    const u32 kv_head = blockIdx.y;
    const Queries queries = {cache, segment, kv_head};
    Shared& shared = *(Shared*)(shared_memory() + LevelTable::bytes());
    LevelTable::fill(keys.codec, KEYS, false);
    LevelTable::fill(values.codec, VALUES, false);
    if (threadIdx.x < QUERIES) shared.highest[threadIdx.x] = LOWEST_SCORE;
    wait_for_inputs();
    if (queries.in_segment(0) >= queries.count()) return;
    queries.fill_panel(p.inputs.queries, shared.queries());
    publish_panel();

    const Tiles<PAGE_TOKENS> tiles(p, segment, blockIdx.z % p.splits, queries.position(0),
                                   queries.position(QUERIES - 1));
    const u32* page_table = cache.page_table(segment);
    const Means means = {shared.means(), key_coding.family == SEALED ? keys.stride : values.stride};
    Attention attention = {shared};
    UNROLL for (u32 n = 0; n < 2 * HELD_STRIPS; n++) attention.sums[n / 2][n % 2].clear();

    u32 page = tiles.paged_count != 0 ? page_table[tiles.first_tile] : 0;
    ROLLED for (u32 index = 0; index < tiles.paged_count; index++) {
        // The segment's own page comes after the last of these.
        const u32 page_index = tiles.first_tile + index, next_page = page_table[page_index + 1];
        if (cache.has_sinks() && (index == 0 || page_index % MEAN_PAGES == 0)) {
            const auto fill = [&](u32 side) {
                if (cache.pages(side).codec.coding.family != SEALED) return;
                means.fill(cache, segment, kv_head, side, page_index / MEAN_PAGES * MEAN_PAGES, page_index,
                           segment.page_index(), shared.scratch());
            };
            __syncthreads();
            if (uniform_warp() < PRODUCERS) fill(KEYS);
            else fill(VALUES);
        }
        const auto reader = [&](const Pages& pages, Coding coding, u32 side) -> PageReader {
            return {pages,
                    coding,
                    kv_head,
                    head_in_page(pages, coding, page, kv_head),
                    means.of_page(side, page_index),
                    shared.scales(cache, index, side)};
        };
        const u32 start = PAGE_TOKENS * page_index;
        attention.add_page({reader(keys, key_coding, KEYS)}, {reader(values, value_coding, VALUES)}, queries, start,
                           tiles.first_paged, start + PAGE_TOKENS);
        page = next_page;
    }

    const u8* slot = p.inputs.slots + u64(blockIdx.z / p.splits) * cache.slot_bytes();
    ROLLED for (u32 index = tiles.paged_count; index < tiles.count; index++) {
        const u32 start = tiles.start(index);
        const auto reader = [&](const Pages& pages, Coding coding, u32 side) -> PageReader {
            const u8* rows = coding.family == SEALED
                                 ? slot + pages.sink_row(kv_head, tiles.is_sinks(index) ? 0 : SINK_TOKENS)
                                 : head_in_page(pages, coding, page_table[start / PAGE_TOKENS], kv_head);
            return {pages, open_coding(coding), kv_head, rows, nullptr, shared.scales(cache, index, side)};
        };
        attention.add_page({reader(keys, key_coding, KEYS)}, {reader(values, value_coding, VALUES)}, queries, start, 0,
                           tiles.is_sinks(index) ? SINK_TOKENS : start + PAGE_TOKENS);
    }
    start_next_kernel();
    __syncthreads();
    attention.hand_in(p, queries);
}
