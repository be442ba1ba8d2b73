// How a warp of `wide.cu` reads one side of a page: straight into the tensor cores' A operands, with
// scales and means folded in.
//
// It works in *units* of four octets in each lane, which make four operands:
//
//   of keys    two strips of the warp's 16 positions
//   of values  one of the warp's strips, for a run of 32 positions
#pragma once
#include <attention/prefill_scales.cuh>

constexpr u32 WARPS = 8;
constexpr u32 UNITS = 8;
// The strips of values that a warp sums.
constexpr u32 HELD_STRIPS = 2;

// The positions of a page are dealt out so that a lane scores this one and the fourth after it. Their
// weights then make one pair of an octet of the values.
DEVICE u32 own_row() { return RUN * (warp() / 2) + 8 * (quad() % 4) + 2 * (warp() % 2) + quad() / 4; }

// Whether a warp has a strip of values in this turn. All warps multiply if any does, so the rest repeat the last.
DEVICE bool has_turn(u32 turn) { return WARPS * turn < CONSTANT(value_strips); }
DEVICE u32 own_strip(u32 turn) { return min(WARPS * turn + warp(), CONSTANT(value_strips) - 1); }

struct UnitCodes {
    u32 low[4], high[4];
};

struct PageReader {
    const Pages& pages;
    Coding coding;
    u32 head;
    const u8* start;  // as `head_in_page` gives it, or a slot's rows
    const u16* mean;  // rotated, in shared memory
    u32* scales;      // in shared memory: `[scale_count][positions in paired order]`, in f16

    // Four warps put the page's scales there.
    DEVICE void stage_scales() const {
        if (coding.family == DENSE) return;
        UNROLL_4 for (u32 i = threadIdx.x % (PRODUCERS * WARP); i < pages.scale_count() * PAGE_TOKENS / 2;
                      i += PRODUCERS * WARP) {
            const u32 strip = i / (PAGE_TOKENS / 2), pair = i % (PAGE_TOKENS / 2);
            RowScales stored;
            stored.fetch(pages, coding, start, head, column(strip), pair / 4 * 8 + pair % 4, 4);
            scales[i] = stored.pair(pages, coding);
        }
    }

    DEVICE u32 column(u32 strip) const { return pages.window_start(head) + STRIP * strip; }
    DEVICE const u32* scales_of(u32 strip) const { return scales + pages.scale_of_strip(strip) * PAGE_TOKENS / 2; }
    DEVICE bool has_high_word() const { return has_high_field(coding.bits) || coding.bits == 8; }
    DEVICE DenseRows dense_rows() const { return {start, pages.stride, coding}; }
};

// Octets 0 and 1 are of the unit's first strip, and 2 and 3 of its second.
struct KeyReader : PageReader {
    static DEVICE bool has_unit(u32 unit) { return 2 * unit < CONSTANT(key_strips); }
    static DEVICE u32 strip_of(u32 unit, u32 i) { return min(2 * unit + i / 2, CONSTANT(key_strips) - 1); }

    DEVICE void fetch(u32 unit, UnitCodes& codes) const {
        if (coding.family == DENSE || !has_unit(unit)) return;
        // What each strip adds to this is known at compile time.
        const u8* first_run = start + run_offset(KEYS, coding.bits, own_row(), column(0));
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32* run =
                (const u32*)(first_run + run_offset(KEYS, coding.bits, 0, STRIP * strip_of(unit, i))) + 4 * (i % 2);
            codes.low[i] = run[word_step(KEYS) * low_word(coding.bits, in_quad())];
            if (has_high_word()) codes.high[i] = run[word_step(KEYS) * high_word(coding.bits, in_quad())];
        }
    }

    DEVICE void expand(u32 unit, const UnitCodes& codes, uint4 (&octets)[4]) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 strip = strip_of(unit, i), first = STRIP * strip + 8 * in_quad();
            if (coding.family == DENSE) {
                octets[i] = dense_rows().key_octet(own_row() + 4 * (i % 2), first);
                continue;
            }
            const u32 scale = pair_repeat(scales_of(strip)[paired_order(own_row()) / 2], i % 2);
            const uint4 levels =
                expand_octet<false>(LevelTable(KEYS), coding.bits, in_quad(), codes.low[i], codes.high[i]);
            octets[i] = scale_octet(levels, {scale, scale, scale, scale},
                                    coding.family == SEALED ? load<uint4>(mean + first) : uint4{});
        }
    }
};

// Octet `i` is of column `4g + i` of the strip.
struct ValueReader : PageReader {
    static constexpr u32 RUNS = PAGE_TOKENS / RUN;

    static DEVICE bool has_unit(u32 unit) { return unit < UNITS && has_turn(unit / RUNS); }

    DEVICE void fetch(u32 unit, UnitCodes& codes) const {
        if (coding.family == DENSE || !has_unit(unit)) return;
        const u8* first_run = start + run_offset(VALUES, coding.bits, 0, column(own_strip(unit / RUNS))) + 16 * quad();
        const u8* run = first_run + run_offset(VALUES, coding.bits, unit % RUNS * RUN, 0);
        unpack(stream_16(run + 4 * word_step(VALUES) * low_word(coding.bits, in_quad())), codes.low);
        if (has_high_word())
            unpack(stream_16(run + 4 * word_step(VALUES) * high_word(coding.bits, in_quad())), codes.high);
    }

    DEVICE void expand(u32 unit, const UnitCodes& codes, uint4 (&octets)[4]) const {
        const u32 strip = own_strip(unit / RUNS), row = unit % RUNS * RUN + 8 * in_quad(),
                  first = STRIP * strip + 4 * quad();
        if (coding.family == DENSE) return dense_rows().value_octets(row, first, octets);
        const uint4 row_scales = load<uint4>(scales_of(strip) + row / 2);
        const uint2 means = coding.family == SEALED ? load<uint2>(mean + first) : uint2{};
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 own = pair_repeat(i < 2 ? means.x : means.y, i % 2);
            const uint4 levels =
                expand_octet<false>(LevelTable(VALUES), coding.bits, in_quad(), codes.low[i], codes.high[i]);
            octets[i] = scale_octet(levels, row_scales, {own, own, own, own});
        }
    }
};
