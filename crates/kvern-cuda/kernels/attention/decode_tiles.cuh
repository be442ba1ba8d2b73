// One warp's attention over tiles of 32 positions, for up to 8 queries of a KV head.
//
// Keys and values become the tensor cores' A operand, so each code is expanded once for all the
// queries. A lane has the scores of positions `4g` to `4g + 3`, and the sums of those columns of
// each strip, for queries `2c` and `2c + 1`.
#pragma once
#include <attention/decode_reader.cuh>
#include <attention/partials.cuh>

constexpr u32 QUERIES = 8;
// The most strips of values that a warp sums.
constexpr u32 HELD_STRIPS = 8;

// Unrolled for all but the widest heads.
template <class Visit> DEVICE void for_each_strip(u32 strips, Visit visit) {
    UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
        if (strip < strips) visit(strip);
    }
    ROLLED for (u32 strip = HELD_STRIPS; strip < strips; strip++) visit(strip);
}

// The block's queries in shared memory, as B operands: `[strips][lane]`.
struct Queries {
    uint4* plain;    // for dense keys, and for the means of sealed ones
    uint4* rotated;  // for codes
    float scale;
};

struct Tile {
    const u8 *keys, *values;
    u32 run;
    u32 first, end;  // the visible rows of the run
};

struct Readers {
    Reader<KEYS> keys;
    Reader<VALUES> values;

    DEVICE void start(const Tile& tile) const {
        keys.start_tile(tile.keys, tile.run), keys.start_page(tile.keys);
        end_copy_group();
        values.start_tile(tile.values, tile.run), values.start_page(tile.values);
        end_copy_group();
    }
};

struct Attention {
    float highest[2] = {LOWEST_SCORE, LOWEST_SCORE};
    float totals[2] = {};       // of this lane's positions
    float page_totals[2] = {};  // the same, since the last sealed page of values
    float mean_scores[2] = {};
    float sums[HELD_STRIPS][4][2] = {};

    // Every row of A is the mean, so every quad gets its scores.
    DEVICE void score_mean(const Reader<KEYS>& keys, const Queries& queries) {
        float even[4] = {}, odd[4] = {};
        for_each_strip(keys.strips, [&](u32 strip) {
            const uint4 a = load<uint4>(keys.mean() + 16 * (4 * strip + in_quad())),
                        b = queries.plain[strip * WARP + lane()];
            mma_f16(even, {a.x, 0, a.y, 0}, b.x, b.y), mma_f16(odd, {a.z, 0, a.w, 0}, b.z, b.w);
        });
        UNROLL for (u32 q = 0; q < 2; q++) mean_scores[q] = (even[q] + odd[q]) * queries.scale;
    }

    DEVICE void score(const Reader<KEYS>& keys, const Tile& tile, const Queries& queries, float (&scores)[4][2]) const {
        const uint4* query = (keys.coding.family == DENSE ? queries.plain : queries.rotated) + lane();
        float row_scales[4];
        for_each_strip(keys.strips, [&](u32 strip) {
            uint4 octets[4];
            keys.expand(tile.keys, tile.run, strip, octets);
            if (keys.coding.family != BLOCKS) return multiply_octets<false>(scores, octets, query[strip * WARP]);
            float part[4][2] = {};
            multiply_octets<false>(part, octets, query[strip * WARP]);
            keys.row_scales(tile.run, strip, row_scales);
            UNROLL for (u32 i = 0; i < 8; i++) scores[i / 2][i % 2] += row_scales[i / 2] * part[i / 2][i % 2];
        });
        const bool is_sealed = keys.coding.family == SEALED;
        keys.row_scales(tile.run, 0, row_scales);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const float scale = keys.tile_scale() * queries.scale * (is_sealed ? row_scales[i] : 1.0f);
            UNROLL for (u32 q = 0; q < 2; q++) scores[i][q] =
                scores[i][q] * scale + (is_sealed ? mean_scores[q] : 0.0f);
        }
    }

    // Turns scores into weights, under the highest score so far.
    DEVICE void weigh(const Tile& tile, float (&scores)[4][2], u32 strips) {
        if (tile.first != 0 || tile.end != RUN) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                if (4 * quad() + i < tile.first || 4 * quad() + i >= tile.end) scores[i][0] = scores[i][1] = MASKED;
            }
        }
        float own[2];
        UNROLL for (u32 q = 0; q < 2; q++) own[q] =
            fmaxf(fmaxf(scores[0][q], scores[1][q]), fmaxf(scores[2][q], scores[3][q]));
        if (__any_sync(ALL_LANES, own[0] > highest[0] || own[1] > highest[1])) {
            UNROLL for (u32 q = 0; q < 2; q++) {
                const float raised = fmaxf(highest[q], warp_max<4>(own[q])), kept = fast_exp2(highest[q] - raised);
                highest[q] = raised, totals[q] *= kept, page_totals[q] *= kept;
                UNROLL for (u32 i = 0; i < 4 * HELD_STRIPS; i++) {
                    if (i / 4 < strips) sums[i / 4][i % 4][q] *= kept;
                }
            }
        }
        UNROLL for (u32 i = 0; i < 8; i++) {
            float& score = scores[i / 2][i % 2];
            score = fast_exp2(score - highest[i % 2]), page_totals[i % 2] += score;
        }
    }

    DEVICE void add_values(const Reader<VALUES>& values, const Tile& tile, const float (&weights)[4][2]) {
        const bool is_bfloat = values.coding.family != DENSE || values.coding.is_bfloat;
        u32 pairs[4];
        UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
            if (strip >= values.strips) continue;
            if (strip == 0 || values.coding.family == BLOCKS) {
                float row_scales[4];
                values.row_scales(tile.run, strip, row_scales);
                // Transposed, lane (query, c) has positions 8c + i and 8c + 4 + i: the codes' order.
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const float scale = values.tile_scale() * row_scales[i];
                    const float first = weights[i][0] * scale, second = weights[i][1] * scale;
                    pairs[i] = transpose_pairs(is_bfloat ? bf16_pair(first, second) : small_f16_pair(first, second));
                }
            }
            uint4 octets[4];
            values.expand(tile.values, tile.run, strip, octets);
            if (is_bfloat) multiply_octets<true>(sums[strip], octets, pack(pairs));
            else multiply_octets<false>(sums[strip], octets, pack(pairs));
        }
    }

    // Adds a sealed page's mean, rotated as its codes are, with the weight of all its positions.
    DEVICE void add_mean(const Reader<VALUES>& values, float* scratch) {
        const Pages& pages = values.pages;
        __syncwarp();
        ROLLED for (u32 start = 0; start < pages.stride; start += CHUNK) {
            const u32 column = start + 4 * lane();
            if (column >= pages.stride) break;
            const uint2 mean = load<uint2>(values.mean() + 2 * column);
            store(scratch + column,
                  float4{first_f16(mean.x), second_f16(mean.x), first_f16(mean.y), second_f16(mean.y)});
        }
        pages.codec.rotation.apply(scratch, pages.stride, false);
        const float weights[2] = {warp_sum<4>(page_totals[0]), warp_sum<4>(page_totals[1])};
        const float* own = scratch + values.first_column - values.head * pages.stride + 4 * quad();
        UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
            if (strip >= values.strips) continue;
            float mean[4];
            unpack(load<float4>(own + STRIP * strip), mean);
            UNROLL for (u32 i = 0; i < 8; i++) sums[strip][i / 2][i % 2] += mean[i / 2] * weights[i % 2];
        }
    }

    // Attends over `count` tiles, of which the first has been started. Each side starts its next
    // tile as soon as it has used this one.
    template <class PageOf, class TileOf>
    DEVICE void run(const Readers& readers, const PageOf& page_of, const TileOf& tile_of, u32 count,
                    const Queries& queries, float* scratch) {
        if (count == 0) return;
        const Reader<KEYS>& keys = readers.keys;
        const Reader<VALUES>& values = readers.values;
        u32 page = page_of(0), next_page = page_of(min(1u, count - 1));
        ROLLED for (u32 index = 0; index < count; index++) {
            const u32 later_page = page_of(min(index + 2, count - 1));
            const Tile tile = tile_of(index, page), next = tile_of(index + 1, next_page);
            const bool has_next = index + 1 < count;
            keys.wait();
            if (keys.coding.family == SEALED && (index == 0 || tile.run == 0)) score_mean(keys, queries);
            float scores[4][2] = {};
            score(keys, tile, queries, scores);
            if (has_next) keys.start_tile(next.keys, next.run);
            if (has_next && next.run == 0) keys.start_page(next.keys);
            end_copy_group();

            weigh(tile, scores, values.strips);
            values.wait();
            add_values(values, tile, scores);
            if (has_next) values.start_tile(next.values, next.run);
            if (!has_next || next.run == 0) {
                if (values.coding.family == SEALED) add_mean(values, scratch);
                if (has_next) values.start_page(next.values);
                UNROLL for (u32 q = 0; q < 2; q++) totals[q] += page_totals[q], page_totals[q] = 0.0f;
            }
            end_copy_group();
            page = next_page, next_page = later_page;
        }
    }
};
