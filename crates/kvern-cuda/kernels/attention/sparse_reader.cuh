// How sparse attention reads its blocks of four positions, for any cache type.
//
// Eight blocks make a *tile*, which goes to the tensor cores as in `decode_tiles.cuh`. Of the keys,
// quad `g` reads block `g`. Of the values, lane `c` of each quad reads blocks `2c` and `2c + 1`.
#pragma once
#include <attention/octets.cuh>

constexpr u32 TILE_BLOCKS = RUN / BLOCK_TOKENS;

struct alignas(16) Block {
    u32 page, row;
    u32 rows;     // those that the token sees: 0 past the end of its list
    u32 in_slot;  // where a sealed side has it in f16: `IN_PAGE` if it does not
};

enum : u32 { IN_PAGE, IN_SINKS, IN_OPEN_PAGE };

// The words that hold a block's codes in four neighbouring keys or value columns.
struct BlockCodes {
    u32 low[4] = {}, high[4] = {};
};

// Whatever is asked of a block in a form that it does not have is zeros.
template <u32 SIDE> struct BlockReader {
    const Cache& cache;
    const Segment& segment;
    Pages pages;
    u32 head;

    DEVICE u32 family() const { return pages.codec.coding.family; }
    DEVICE u32 bits() const { return pages.codec.coding.bits; }

    DEVICE bool is_coded(const Block& block) const {
        return block.rows != 0 && (family() == BLOCKS || (family() == SEALED && block.in_slot == IN_PAGE));
    }

    DEVICE bool is_dense(const Block& block) const { return family() != BLOCKS && block.rows != 0 && !is_coded(block); }

    // Some neighbouring f16 of a sealed page's mean. `column` counts from the start of the head's window.
    template <class T> DEVICE T mean(const Block& block, u32 column) const {
        if (family() != SEALED || !is_coded(block)) return {};
        return load<T>(pages.page(block.page) + pages.mean(head) + 2 * column);
    }

    // The factors on the levels of a strip's four rows. Rows that are not seen get 0.
    DEVICE void scales(const Block& block, u32 strip, float (&found)[4]) const {
        const u8* page = pages.page(block.page);
        const u8* stored = page + pages.row_scales(pages.codec.coding, head, pages.window_start(head) + STRIP * strip);
        uint2 words = {};
        float unit = pages.codec.gain;
        if (is_coded(block) && family() == BLOCKS) words = load<uint2>(stored + 2 * block.row);
        if (is_coded(block) && family() == SEALED) {
            words.x = load<u32>(stored + block.row);
            unit = load<float>(page + pages.unit(head));
        }
        UNROLL for (u32 i = 0; i < 4; i++) {
            const float scale = family() == SEALED ? float(words.x >> 8 * i & 0xff)
                                                   : from_f16((i < 2 ? words.x : words.y) >> 16 * (i % 2));
            found[i] = i < block.rows ? scale * unit * pages.codec.peak : 0.0f;
        }
    }

    DEVICE BlockCodes codes(const Block& block, u32 column, u32 low_word, u32 high_word, bool has_high) const {
        BlockCodes found;
        if (!is_coded(block)) return found;
        const u8* run = pages.page(block.page) + run_offset(SIDE, bits(), block.row, pages.window_start(head) + column);
        unpack(stream_16(run + 4 * word_step(SIDE) * low_word), found.low);
        if (has_high) unpack(stream_16(run + 4 * word_step(SIDE) * high_word), found.high);
        return found;
    }

    DEVICE DenseRows dense_rows(const Block& block) const {
        const Coding coding = open_coding(pages.codec.coding);
        const u8* start = family() != SEALED          ? head_in_page(pages, coding, block.page, head)
                          : block.in_slot == IN_SINKS ? cache.sinks_slot(segment) + pages.sink_row(head, 0)
                                                      : cache.open_slot(segment) + pages.open_row(head, 0);
        return {start, pages.stride, coding};
    }
};

// A lane gets octet `c` of a strip, for each of a block's four keys.
struct KeyReader : BlockReader<KEYS> {
    DEVICE BlockCodes fetch(const Block& block, u32 strip) const {
        return codes(block, STRIP * strip, low_word(bits(), in_quad()), high_word(bits(), in_quad()),
                     has_high_field(bits()) || bits() == 8);
    }

    DEVICE void expand(const BlockCodes& codes, uint4 (&octets)[4]) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            octets[i] = expand_octet<false>(LevelTable(KEYS), bits(), in_quad(), codes.low[i], codes.high[i]);
        }
    }

    DEVICE void read_dense(const Block& block, u32 strip, uint4 (&octets)[4]) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const bool exists = is_dense(block) && i < block.rows;
            octets[i] = exists ? dense_rows(block).key_octet(block.row + i, STRIP * strip + 8 * in_quad()) : uint4{};
        }
    }
};

// A lane gets columns `4g` to `4g + 3` of a strip, each as an octet of the rows of two blocks.
struct ValueReader : BlockReader<VALUES> {
    static DEVICE u32 column(u32 strip) { return STRIP * strip + 4 * quad(); }

    DEVICE BlockCodes fetch(const Block& block, u32 strip) const {
        const u32 index = block.row % RUN;
        return codes(block, column(strip), low_field(bits(), index).word, high_field(bits(), index).word,
                     has_high_field(bits()));
    }

    // The codes of a block's four rows in column `i`, a byte for each.
    DEVICE u32 code_bytes(const Block& block, const BlockCodes& codes, u32 i) const {
        const auto bytes = [](u32 word, Field field) {
            return word >> field.shift & 0x01010101 * ((1 << field.width) - 1);
        };
        const Field low = low_field(bits(), block.row % RUN), high = high_field(bits(), block.row % RUN);
        return bytes(codes.low[i], low) | bytes(codes.high[i], high) << low.width;
    }

    DEVICE void expand(const Block (&blocks)[2], const BlockCodes (&codes)[2], uint4 (&octets)[4]) const {
        const LevelTable table(VALUES);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 first = code_bytes(blocks[0], codes[0], i), second = code_bytes(blocks[1], codes[1], i);
            // Codes of two or three bits pass for those of four, and codes of six bits for those of eight.
            const auto widened = [&](u32 bytes) { return bits() == 6 ? bytes << 2 | 0x02020202 : bytes; };
            octets[i] = has_table(bits()) ? expand_octet<false>(table, 4, 0, first | second << 4, 0)
                                          : expand_octet<false>(table, 8, 0, widened(first), widened(second));
        }
    }

    DEVICE void read_dense(const Block (&blocks)[2], u32 strip, uint4 (&octets)[4]) const {
        uint2 rows[8];
        UNROLL for (u32 i = 0; i < 8; i++) {
            const Block& block = blocks[i / 4];
            const bool exists = is_dense(block) && i % 4 < block.rows;
            rows[i] = exists ? dense_rows(block).value_columns(block.row + i % 4, column(strip)) : uint2{};
        }
        transpose_rows(rows, octets);
    }
};
