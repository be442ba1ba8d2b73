// How sparse attention reads a block of four positions, four columns at a time, for any cache type.
//
// One load has those 16 codes on either side: a word holds four neighbours along the summed axis,
// and four words lie side by side across it.
#pragma once
#include <attention/octets.cuh>

struct Block {
    u32 page, row;
    u32 rows;     // those that the token sees: 0 past the end of its list
    u32 in_slot;  // where a sealed side has it in f16: `IN_PAGE` if it does not
};

enum : u32 { IN_PAGE, IN_SINKS, IN_OPEN_PAGE };

template <u32 SIDE> struct BlockReader {
    const Cache& cache;
    const Segment& segment;
    Pages pages;
    u32 head;
    const float* levels;  // in shared memory

    DEVICE bool is_coded(const Block& block) const {
        const u32 family = pages.codec.coding.family;
        return family == BLOCKS || (family == SEALED && block.in_slot == IN_PAGE);
    }

    DEVICE bool has_mean(const Block& block) const { return pages.codec.coding.family == SEALED && is_coded(block); }

    // `column` counts from the start of the head's window, here and below.
    DEVICE void mean(const Block& block, u32 column, float (&found)[4]) const {
        const uint2 halves = load<uint2>(pages.page(block.page) + pages.mean(head) + 2 * column);
        unpack(float4{first_f16(halves.x), second_f16(halves.x), first_f16(halves.y), second_f16(halves.y)}, found);
    }

    // `[row][column]`, still rotated if the block is coded. Rows that are not seen are zeros.
    DEVICE void read(const Block& block, u32 column, float (&found)[4][4]) const {
        if (is_coded(block)) read_coded(block, pages.window_start(head) + column, found);
        else read_dense(block, column, found);
    }

    DEVICE void read_coded(const Block& block, u32 column, float (&found)[4][4]) const {
        const Coding coding = pages.codec.coding;
        const u8* page = pages.page(block.page);
        const u8* run = page + run_offset(SIDE, coding.bits, block.row, column);
        const u32 index = (SIDE == KEYS ? column : block.row) % RUN;
        const Field low = low_field(coding.bits, index), high = high_field(coding.bits, index);
        u32 words[4], tops[4] = {};
        unpack(load<uint4>(run + 4 * word_step(SIDE) * low.word), words);
        if (has_high_field(coding.bits)) unpack(load<uint4>(run + 4 * word_step(SIDE) * high.word), tops);

        const u8* scales = page + pages.row_scales(coding, head, column);
        const float factor = coding.family == SEALED ? load<float>(page + pages.unit(head)) : pages.codec.gain;
        UNROLL for (u32 row = 0; row < 4; row++) {
            const u32 at = block.row + row;
            const float stored = coding.family == SEALED ? scales[at] : from_f16(load<u16>(scales + 2 * at));
            const float scale = row < block.rows ? stored * factor : 0.0f;
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 word = SIDE == KEYS ? row : i, byte = SIDE == KEYS ? i : row;
                const u32 code = (words[word] >> (low.shift + 8 * byte) & ((1 << low.width) - 1)) |
                                 (tops[word] >> (high.shift + 8 * byte) & ((1 << high.width) - 1)) << low.width;
                found[row][i] = scale * (has_table(coding.bits) ? levels[code] : grid_level(coding.bits, code));
            }
        }
    }

    DEVICE void read_dense(const Block& block, u32 column, float (&found)[4][4]) const {
        const Coding coding = open_coding(pages.codec.coding);
        const u8* rows = pages.codec.coding.family != SEALED ? head_in_page(pages, coding, block.page, head)
                         : block.in_slot == IN_SINKS         ? cache.sinks_slot(segment) + pages.sink_row(head, 0)
                                                             : cache.open_slot(segment) + pages.open_row(head, 0);
        UNROLL for (u32 i = 0; i < 16; i++) {
            const bool exists = i / 4 < block.rows && column < pages.stride;
            found[i / 4][i % 4] =
                exists ? load_dense(coding, rows, (block.row + i / 4) * pages.stride + column + i % 4) : 0.0f;
        }
    }
};
