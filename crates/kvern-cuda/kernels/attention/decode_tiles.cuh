// One warp's attention over tiles of 32 positions, for `SETS` sets of 8 queries of a KV head.
//
// Keys and values become the tensor cores' A operand, so each code is expanded once for all the
// queries. A lane has the scores of positions `4g` to `4g + 3`, and the sums of those columns of
// each strip, for queries `2c` and `2c + 1` of each set. No query's results depend on another's: a tile
// that it cannot see adds zeros.
#pragma once
#include <attention/decode_reader.cuh>
#include <attention/partials.cuh>

constexpr u32 QUERIES = 8;
// The most strips of values that a warp sums.
constexpr u32 HELD_STRIPS = 8;
// Weights are relative to a high score, which is replaced only by one that is so many bits higher. That
// spares most tiles a rescaling of the sums, and leaves the weights within f16's range.
constexpr float SLACK_BITS = 8.0f;

// Unrolled for all but the widest heads.
template <class Visit> DEVICE void for_each_strip(u32 strips, Visit visit) {
    UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
        if (strip < strips) visit(strip);
    }
    ROLLED for (u32 strip = HELD_STRIPS; strip < strips; strip++) visit(strip);
}

// The block's queries in shared memory, as B operands: `[SETS][strips][lane]`.
struct Queries {
    uint4* plain;    // for dense keys, and for the means of sealed ones
    uint4* rotated;  // for codes
    float scale;

    static DEVICE u32 start(u32 set, u32 strip = 0) { return (set * CONSTANT(key_strips) + strip) * WARP; }
};

// A block's part of a segment's queries of one KV head, which go by token and then by head.
struct Pass {
    const Cache& cache;
    u32 first_position;  // the segment's
    u32 first, count;

    // In the segment, and in the group.
    DEVICE u32 token(u32 query) const { return cache.kv_head_of(first + query); }
    DEVICE u32 head(u32 query) const { return cache.in_group(first + query); }
    DEVICE u32 position(u32 query) const { return first_position + token(query); }
};

struct Tile {
    const u8 *keys, *values;
    u32 run;
    u32 start;       // the position of its first row
    u32 first, end;  // the rows that any query may see
    bool is_whole;   // whether every query sees every row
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
    const Pass& pass;
    float highest[SETS][2];
    float totals[SETS][2] = {};       // of this lane's positions
    float page_totals[SETS][2] = {};  // the same, since the last sealed page of values
    float mean_scores[SETS][2] = {};
    float sums[SETS][HELD_STRIPS][4][2] = {};

    DEVICE explicit Attention(const Pass& pass) : pass(pass) {
        UNROLL for (u32 i = 0; i < 2 * SETS; i++) highest[i / 2][i % 2] = LOWEST_SCORE;
    }

    // Every row of A is the mean, so every quad gets its scores.
    DEVICE void score_mean(const Reader<KEYS>& keys, const Queries& queries) {
        UNROLL for (u32 set = 0; set < SETS; set++) {
            float even[4] = {}, odd[4] = {};
            for_each_strip(keys.strips, [&](u32 strip) {
                const uint4 a = load<uint4>(keys.mean() + 16 * (4 * strip + in_quad())),
                            b = queries.plain[Queries::start(set, strip) + lane()];
                mma_f16(even, {a.x, 0, a.y, 0}, b.x, b.y), mma_f16(odd, {a.z, 0, a.w, 0}, b.z, b.w);
            });
            UNROLL for (u32 q = 0; q < 2; q++) mean_scores[set][q] = __fmul_rn(even[q] + odd[q], queries.scale);
        }
    }

    DEVICE void score(const Reader<KEYS>& keys, const Tile& tile, const Queries& queries,
                      float (&scores)[SETS][4][2]) const {
        const uint4* operands = (keys.coding.family == DENSE ? queries.plain : queries.rotated) + lane();
        float row_scales[4];
        for_each_strip(keys.strips, [&](u32 strip) {
            uint4 octets[4];
            keys.expand(tile.keys, tile.run, strip, octets);
            if (keys.coding.family == BLOCKS) keys.row_scales(tile.run, strip, row_scales);
            UNROLL for (u32 set = 0; set < SETS; set++) {
                const uint4 operand = operands[Queries::start(set, strip)];
                if (keys.coding.family != BLOCKS) {
                    multiply_octets<false>(scores[set], octets, operand);
                    continue;
                }
                float part[4][2] = {};
                multiply_octets<false>(part, octets, operand);
                UNROLL for (u32 i = 0; i < 8; i++) scores[set][i / 2][i % 2] += row_scales[i / 2] * part[i / 2][i % 2];
            }
        });
        const bool is_sealed = keys.coding.family == SEALED;
        keys.row_scales(tile.run, 0, row_scales);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const float scale = keys.tile_scale() * queries.scale * (is_sealed ? row_scales[i] : 1.0f);
            UNROLL for (u32 n = 0; n < 2 * SETS; n++) {
                float& score = scores[n / 2][i][n % 2];
                score = fmaf(score, scale, is_sealed ? mean_scores[n / 2][n % 2] : 0.0f);
            }
        }
    }

    DEVICE void mask(const Tile& tile, float (&scores)[SETS][4][2]) const {
        UNROLL for (u32 n = 0; n < 2 * SETS; n++) {
            const u32 position = pass.position(QUERIES * (n / 2) + 2 * in_quad() + n % 2);
            const u32 first = max(tile.start + tile.first, pass.cache.first_visible(position)),
                      end = min(tile.start + tile.end, position + 1);
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 seen = tile.start + 4 * quad() + i;
                if (seen < first || seen >= end) scores[n / 2][i][n % 2] = MASKED;
            }
        }
    }

    // Turns a set's scores into weights, relative to `highest`.
    DEVICE void weigh(u32 set, float (&scores)[4][2], u32 strips) {
        float own[2];
        UNROLL for (u32 q = 0; q < 2; q++) own[q] =
            fmaxf(fmaxf(scores[0][q], scores[1][q]), fmaxf(scores[2][q], scores[3][q]));
        if (__any_sync(ALL_LANES, own[0] - highest[set][0] > SLACK_BITS || own[1] - highest[set][1] > SLACK_BITS)) {
            UNROLL for (u32 q = 0; q < 2; q++) {
                const float best = warp_max<4>(own[q]);
                const float raised = best - highest[set][q] > SLACK_BITS ? best : highest[set][q];
                const float kept = fast_exp2(highest[set][q] - raised);
                highest[set][q] = raised;
                totals[set][q] = __fmul_rn(totals[set][q], kept);
                page_totals[set][q] = __fmul_rn(page_totals[set][q], kept);
                UNROLL for (u32 i = 0; i < 4 * HELD_STRIPS; i++) {
                    if (i / 4 < strips) sums[set][i / 4][i % 4][q] *= kept;
                }
            }
        }
        UNROLL for (u32 i = 0; i < 8; i++) {
            float& score = scores[i / 2][i % 2];
            score = fast_exp2(score - highest[set][i % 2]), page_totals[set][i % 2] += score;
        }
    }

    DEVICE void add_values(const Reader<VALUES>& values, const Tile& tile, const float (&weights)[SETS][4][2]) {
        const bool is_bfloat = values.coding.family != DENSE || values.coding.is_bfloat;
        u32 pairs[SETS][4];
        UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
            if (strip >= values.strips) continue;
            if (strip == 0 || values.coding.family == BLOCKS) {
                float row_scales[4];
                values.row_scales(tile.run, strip, row_scales);
                // Transposed, lane (query, c) has positions 8c + i and 8c + 4 + i: the codes' order.
                UNROLL for (u32 n = 0; n < 4 * SETS; n++) {
                    const u32 set = n / 4, i = n % 4;
                    const float scale = values.tile_scale() * row_scales[i];
                    const float first = weights[set][i][0] * scale, second = weights[set][i][1] * scale;
                    pairs[set][i] =
                        transpose_pairs(is_bfloat ? bf16_pair(first, second) : small_f16_pair(first, second));
                }
            }
            uint4 octets[4];
            values.expand(tile.values, tile.run, strip, octets);
            UNROLL for (u32 set = 0; set < SETS; set++) {
                if (is_bfloat) multiply_octets<true>(sums[set][strip], octets, pack(pairs[set]));
                else multiply_octets<false>(sums[set][strip], octets, pack(pairs[set]));
            }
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
        const float* own = scratch + values.first_column - values.head * pages.stride + 4 * quad();
        UNROLL for (u32 set = 0; set < SETS; set++) {
            const float weights[2] = {warp_sum<4>(page_totals[set][0]), warp_sum<4>(page_totals[set][1])};
            UNROLL for (u32 strip = 0; strip < HELD_STRIPS; strip++) {
                if (strip >= values.strips) continue;
                float mean[4];
                unpack(load<float4>(own + STRIP * strip), mean);
                UNROLL for (u32 i = 0; i < 8; i++) sums[set][strip][i / 2][i % 2] += mean[i / 2] * weights[i % 2];
            }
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
            float scores[SETS][4][2] = {};
            score(keys, tile, queries, scores);
            if (has_next) keys.start_tile(next.keys, next.run);
            if (has_next && next.run == 0) keys.start_page(next.keys);
            end_copy_group();

            if (!tile.is_whole) mask(tile, scores);
            UNROLL for (u32 set = 0; set < SETS; set++) weigh(set, scores[set], values.strips);
            values.wait();
            add_values(values, tile, scores);
            if (has_next) values.start_tile(next.values, next.run);
            if (!has_next || next.run == 0) {
                if (values.coding.family == SEALED) add_mean(values, scratch);
                if (has_next) values.start_page(next.values);
                UNROLL for (u32 n = 0; n < 2 * SETS; n++) totals[n / 2][n % 2] += page_totals[n / 2][n % 2],
                    page_totals[n / 2][n % 2] = 0.0f;
            }
            end_copy_group();
            page = next_page, next_page = later_page;
        }
    }
};
