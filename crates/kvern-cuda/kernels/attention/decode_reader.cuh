// How a warp of the decode kernel reads one side of the cache, a tile of 32 positions at a time.
//
// Codes are copied to a buffer of the warp's own. Loads into registers would do less well: the
// compiler makes a wait for any of them a wait for all, so keys could not arrive while values are
// in use. A buffer holds:
//
//   codes             `[strips][bits]` lines of 128 bytes: one word of each of 32 keys or columns
//   of blocks         `[strips][32 positions]` f16 scales
//   of a sealed page  its 128 scales, the 16 bytes around its unit, and its mean
#pragma once
#include <attention/octets.cuh>

constexpr u32 LINE = 128;

template <u32 SIDE> struct Reader {
    const Pages& pages;
    Coding coding;
    u32 head;
    u32 first_column;  // in the page if it is coded, and in the head if not
    u32 strips;
    u8* buffer;

    DEVICE Reader(const Pages& pages, Coding coding, u32 head, u32 first_strip, u32 strips, u8* buffer)
        : pages(pages), coding(coding), head(head), strips(strips), buffer(buffer) {
        first_column = STRIP * first_strip + (coding.family == DENSE ? 0 : pages.window_start(head));
    }

    // The 16 bytes of keys or columns `4 * four` and on. The lines that a quad reads together hold
    // them in different banks.
    DEVICE u8* codes(u32 strip, u32 word, u32 four) const {
        const u32 in_line = four ^ (coding.bits == 8 ? word & 6 : 2 * word & 6);
        return buffer + (LINE * word + 16 * in_line) + LINE * coding.bits * strip;
    }

    DEVICE u8* scales() const { return buffer + LINE * coding.bits * strips; }
    DEVICE u8* units() const { return scales() + PAGE_TOKENS; }
    DEVICE u8* mean() const { return units() + 16; }

    // Starts to copy a tile, once all lanes have finished with the last.
    DEVICE void start_tile(const u8* page, u32 run) const {
        if (coding.family == DENSE) return;
        const u32 bits = coding.bits, word = lane() / 8, four = lane() % 8;
        const u8* from =
            as_base(page + (run_offset(SIDE, bits, RUN * run, first_column) + 4 * word_step(SIDE) * word + 16 * four));
        __syncwarp();
        UNROLL for (u32 strip = 0; strip < MAX_HEAD_SIZE / STRIP; strip++) {
            if (strip >= strips || (bits < 4 && word >= bits)) continue;
            const u8* line = from + u64(4 * PAGE_TOKENS * bits) * strip;
            start_copy_16(codes(strip, word, four), line);
            if (bits == 8 || (bits == 6 && word < 2))
                start_copy_16(codes(strip, word + 4, four), line + 16 * word_step(SIDE));
        }
        if (coding.family != BLOCKS) return;
        ROLLED for (u32 strip = quad(); strip < strips; strip += WARP / 4) {
            const u32 offset = pages.row_scales(coding, head, first_column + STRIP * strip) + 2 * RUN * run;
            start_copy_16(scales() + 2 * RUN * strip + 16 * in_quad(), page + offset + 16 * in_quad());
        }
    }

    // The same for what a sealed page has beside its codes.
    DEVICE void start_page(const u8* page) const {
        if (coding.family != SEALED) return;
        constexpr u32 UNIT = PAGE_TOKENS / 16;
        // Where each part would start if all the pieces before it were its own too.
        const u32 of_scales = pages.row_scales(coding, head, 0), of_unit = pages.unit(head / 4 * 4) - 16 * UNIT,
                  of_mean = pages.mean(head) - 16 * (UNIT + 1);
        __syncwarp();
        UNROLL for (u32 first = 0; first <= UNIT + MAX_HEAD_SIZE / 8; first += WARP) {
            const u32 piece = first + lane(), last = UNIT + pages.stride / 8;
            const u32 start = piece < UNIT ? of_scales : piece == UNIT ? of_unit : of_mean;
            if (first <= last && piece <= last) start_copy_16(scales() + 16 * piece, page + (start + 16 * piece));
        }
    }

    // The sides take turns to end a group of copies, so only the other's is left unfinished.
    DEVICE void wait() const {
        if (coding.family == DENSE) return;
        wait_for_copies<1>();
        __syncwarp();
    }

    // Octet `c` of a strip, for four neighbouring keys or value columns. Coded values become bf16,
    // whose range spares their weights a scale.
    DEVICE void expand(const u8* page, u32 run, u32 strip, uint4 (&octets)[4]) const {
        const u32 bits = coding.bits, octet = in_quad();
        if (coding.family == DENSE) {
            const DenseRows rows = {page, pages.stride, coding};
            const u64 column = u64(first_column) + STRIP * strip;
            if (SIDE == VALUES) rows.value_octets(RUN * run + 8 * octet, column + 4 * quad(), octets);
            else
                UNROLL for (u32 i = 0; i < 4; i++) octets[i] =
                    rows.key_octet(u64(RUN * run + 4 * quad()) + i, column + 8 * octet);
            return;
        }
        u32 low[4], high[4] = {};
        unpack(load<uint4>(codes(strip, low_word(bits, octet), quad())), low);
        if (has_high_field(bits) || bits == 8) unpack(load<uint4>(codes(strip, high_word(bits, octet), quad())), high);
        UNROLL for (u32 i = 0; i < 4; i++) octets[i] =
            expand_octet<SIDE == VALUES>(LevelTable(SIDE), bits, octet, low[i], high[i]);
    }

    // The factors on the levels of the lane's four positions, apart from `tile_scale`.
    DEVICE void row_scales(u32 run, u32 strip, float (&found)[4]) const {
        uint2 stored = {};
        if (coding.family == SEALED) stored.x = load<u32>(scales() + RUN * run + 4 * quad());
        if (coding.family == BLOCKS) stored = load<uint2>(scales() + 2 * (RUN * strip + 4 * quad()));
        UNROLL for (u32 i = 0; i < 4; i++) {
            // A byte in the low bits of 2^23 is added to it exactly.
            found[i] = coding.family == SEALED
                           ? __uint_as_float(permute_bytes(stored.x, 0x4b000000, 0x7650 + i)) - 8388608.0f
                       : coding.family == BLOCKS ? from_f16((i < 2 ? stored.x : stored.y) >> 16 * (i % 2))
                                                 : 1.0f;
        }
    }

    DEVICE float tile_scale() const {
        if (coding.family == DENSE) return 1.0f;
        return pages.codec.peak * (coding.family == SEALED ? load<float>(units() + 4 * (head % 4)) : pages.codec.gain);
    }
};
