// Prefill's producers: four warps that expand a tile of 64 positions into two panels, with their
// scales and means folded in. A warp takes every fourth strip.
//
// The keys' panel has a column for each position, in paired order, so that the scores come out in
// the order in which the values' panel is summed.
#pragma once
#include <attention/prefill_scales.cuh>
#include <panel.cuh>

constexpr u32 TILE = 64;
constexpr u32 MAX_KEY_STRIPS = 8;

// A lane's codes of one run, and the scales that it is to turn into an f16 pair.
struct RunCodes {
    u32 words[8];

    template <u32 SIDE> DEVICE void fetch(const u8* page, u32 bits, u32 row, u32 column) {
        const u8* run = page + run_offset(SIDE, bits, row, column);
        UNROLL for (u32 word = 0; word < 8; word++) {
            if (word < bits) words[word] = stream_4(run + 4 * word_step(SIDE) * word);
        }
    }

    template <u32 SIDE> DEVICE uint4 octet(u32 bits, u32 index, uint4 scales, uint4 means) const {
        const u32 low = bits == 8             ? words[low_word(8, index)]
                        : low_bits(bits) == 4 ? words[low_word(4, index)]
                                              : words[low_word(2, index)];
        const u32 high = bits == 8   ? words[high_word(8, index)]
                         : bits == 6 ? words[high_word(6, index)]
                                     : words[high_word(3, index)];
        return scale_octet(expand_octet<false>(LevelTable(SIDE), bits, index, low, high), scales, means);
    }
};

// A lane takes rows `lane` and `lane + 32` of the tile, in up to `MAX_KEY_STRIPS` strips.
struct KeyProducer {
    const Pages& pages;
    Coding coding;
    u32 head, first_strip;  // in the head's window
    RunCodes codes[MAX_KEY_STRIPS / PRODUCERS][2];
    RowScales scales[MAX_KEY_STRIPS / PRODUCERS];

    DEVICE KeyProducer(const Pages& pages, Coding coding, u32 head, u32 first_strip = 0)
        : pages(pages), coding(coding), head(head), first_strip(first_strip) {}

    DEVICE u32 strip_of(u32 turn) const { return first_strip + PRODUCERS * turn + producer(); }

    static DEVICE bool has_turn(u32 turn) {
        const u32 strips = CONSTANT(key_strips);
        return PRODUCERS * (turn + 1) <= strips ||
               (PRODUCERS * turn < strips && PRODUCERS * turn + producer() < strips);
    }

    DEVICE void fetch(const u8* page, u32 first_row) {
        UNROLL for (u32 turn = 0; turn < MAX_KEY_STRIPS / PRODUCERS; turn++) {
            if (coding.family == DENSE || !has_turn(turn)) continue;
            const u32 column = pages.window_start(head) + STRIP * strip_of(turn);
            scales[turn].fetch(pages, coding, page, head, column, first_row + lane(), WARP);
            UNROLL for (u32 n = 0; n < 2; n++) codes[turn][n].fetch<KEYS>(page, coding.bits,
                                                                          first_row + WARP * n + lane(), column);
        }
    }

    // Panels have `WIDTH` positions. `runs` point to where the tile's two runs start in their first plane.
    template <int WIDTH>
    DEVICE void expand(const u8* page, u32 first_row, const u16* mean, u8* const (&runs)[2]) const {
        UNROLL for (u32 turn = 0; turn < MAX_KEY_STRIPS / PRODUCERS; turn++) {
            if (!has_turn(turn)) continue;
            const u32 strip = strip_of(turn);
            const auto place = [&](u32 run, u32 row, u32 octet) {
                return runs[run] + (4 * strip + octet) * PLANE_BYTES<WIDTH> + 16 * paired_order(row);
            };
            uint4 octets[8];
            if (coding.family == DENSE) {
                const DenseRows rows = {page, pages.stride, coding};
                UNROLL for (u32 n = 0; n < 8; n++) octets[n] =
                    rows.key_octet(u64(first_row + lane() % 8) + 8 * n, STRIP * strip + 8 * (lane() / 8));
                UNROLL for (u32 n = 0; n < 8; n++) store(place(n / 4, n % 4 * 8 + lane() % 8, lane() / 8), octets[n]);
                continue;
            }
            const u32 both = scales[turn].pair(pages, coding);
            UNROLL for (u32 octet = 0; octet < 4; octet++) {
                const uint4 means = coding.family == SEALED ? load<uint4>(mean + STRIP * strip + 8 * octet) : uint4{};
                UNROLL for (u32 n = 0; n < 2; n++) {
                    const u32 scale = pair_repeat(both, n);
                    octets[2 * octet + n] =
                        codes[turn][n].octet<KEYS>(coding.bits, octet, {scale, scale, scale, scale}, means);
                }
            }
            UNROLL for (u32 i = 0; i < 8; i++) store(place(i % 2, lane(), i / 2), octets[i]);
        }
    }

    // The same for a sealed page's bare levels, which are signed bytes. A word has a pair of each of two octets.
    template <int WIDTH> DEVICE void expand_to_bytes(u8* const (&runs)[2]) const {
        // Added to this f16, a level becomes its lower byte.
        constexpr u32 F16_1280S = 0x65006500;
        const u32 peaks = small_f16_pair(pages.codec.peak, pages.codec.peak);
        UNROLL for (u32 turn = 0; turn < MAX_KEY_STRIPS / PRODUCERS; turn++) {
            if (!has_turn(turn)) continue;
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 run = i % 2, plane = i / 2;
                u32 pairs[2][4], words[4];
                UNROLL for (u32 n = 0; n < 2; n++) {
                    unpack(codes[turn][run].octet<KEYS>(coding.bits, 2 * plane + n, {peaks, peaks, peaks, peaks},
                                                        {F16_1280S, F16_1280S, F16_1280S, F16_1280S}),
                           pairs[n]);
                }
                UNROLL for (u32 n = 0; n < 4; n++) words[n] = permute_bytes(pairs[0][n], pairs[1][n], 0x6420);
                store(runs[run] + (2 * strip_of(turn) + plane) * PLANE_BYTES<WIDTH> + 16 * paired_order(lane()),
                      pack(words));
            }
        }
    }
};

// A lane takes one column of the tile's two runs.
template <int WIDTH> struct ValueProducer {
    const Pages& pages;
    Coding coding;
    u32 head, strip;  // in the head's window
    RunCodes codes[2];
    RowScales scales;

    DEVICE ValueProducer(const Pages& pages, Coding coding, u32 head, u32 first_strip)
        : pages(pages), coding(coding), head(head), strip(first_strip + producer()) {}

    DEVICE bool has_strip() const {
        return CONSTANT(has_whole_panels) || (STRIP * producer() < WIDTH && strip < pages.strips);
    }

    DEVICE void fetch(const u8* page, u32 first_row) {
        if (coding.family == DENSE || !has_strip()) return;
        const u32 column = pages.window_start(head) + STRIP * strip;
        scales.fetch(pages, coding, page, head, column, first_row + 8 * quad() + in_quad(), 4);
        UNROLL for (u32 run = 0; run < 2; run++) codes[run].fetch<VALUES>(page, coding.bits, first_row + RUN * run,
                                                                          column + lane());
    }

    // `scale_pairs` is 32 words of the warp's own. `runs` point to the first plane of each of the tile's two runs.
    DEVICE void expand(const u8* page, u32 first_row, const u16* mean, u32* scale_pairs, u8* const (&runs)[2]) const {
        if (!has_strip()) return;
        const auto place = [&](u32 run, u32 octet, u32 column) {
            return runs[run] + octet * PLANE_BYTES<WIDTH> + 16 * (STRIP * producer() + column);
        };
        uint4 octets[2][4];
        if (coding.family == DENSE) {
            const DenseRows rows = {page, pages.stride, coding};
            UNROLL for (u32 run = 0; run < 2; run++)
                rows.value_octets(first_row + RUN * run + 8 * in_quad(), STRIP * strip + 4 * quad(), octets[run]);
            UNROLL for (u32 i = 0; i < 8; i++) store(place(i / 4, in_quad(), 4 * quad() + i % 4), octets[i / 4][i % 4]);
            return;
        }
        __syncwarp();
        scale_pairs[lane()] = scales.pair(pages, coding);
        __syncwarp();
        const u32 own_mean = coding.family == SEALED ? pair_repeat(mean[STRIP * strip + lane()], 0) : 0;
        UNROLL for (u32 i = 0; i < 8; i++) {
            octets[i / 4][i % 4] = codes[i / 4].template octet<VALUES>(
                coding.bits, i % 4, load<uint4>(scale_pairs + 4 * i), {own_mean, own_mean, own_mean, own_mean});
        }
        UNROLL for (u32 i = 0; i < 8; i++) store(place(i / 4, i % 4, lane()), octets[i / 4][i % 4]);
    }
};
