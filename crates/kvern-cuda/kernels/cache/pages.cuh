// Where things lie in a layer's cache and in a batch. `PageLayout` in `kvern-formats` describes
// the layout, and gives the offsets here.
#pragma once
#include <cache/codec.cuh>

constexpr u32 STRIP = STRIP_COLUMNS;
constexpr u32 RUN = 32;  // the codes along the summed axis that are packed together

// Some bits of a code: `width` of them, `shift` bits up in word `word` of its run.
struct Field {
    u32 word, shift, width;
};

DEVICE Field field_from(u32 first_word, u32 width, u32 index) {
    const u32 start = index / 4 * width;
    return {first_word + start / 8, 8 * (index % 4) + start % 8, width};
}

DEVICE u32 low_bits(u32 bits) { return bits == 3 ? 2 : bits == 6 ? 4 : bits; }
DEVICE bool has_high_field(u32 bits) { return low_bits(bits) != bits; }
DEVICE Field low_field(u32 bits, u32 index) { return field_from(0, low_bits(bits), index); }
DEVICE Field high_field(u32 bits, u32 index) { return field_from(low_bits(bits), bits - low_bits(bits), index); }

// The words from one word of a run to the next.
DEVICE constexpr u32 word_step(u32 side) { return side == KEYS ? PAGE_TOKENS : STRIP; }

// The byte offset in a page of the first word of the run that holds a code.
DEVICE u32 run_offset(u32 side, u32 bits, u32 row, u32 column) {
    const u32 word = side == KEYS ? row : row / RUN * bits * STRIP + column % STRIP;
    return 4 * (column / STRIP * PAGE_TOKENS * bits + word);
}

DEVICE u32 read_code(const u8* page, u32 side, u32 bits, u32 row, u32 column) {
    const u32* run = (const u32*)(page + run_offset(side, bits, row, column));
    const u32 index = (side == KEYS ? column : row) % RUN;
    const auto read = [&](Field field) {
        return run[field.word * word_step(side)] >> field.shift & ((1 << field.width) - 1);
    };
    return read(low_field(bits, index)) | (has_high_field(bits) ? read(high_field(bits, index)) << low_bits(bits) : 0);
}

// A warp writes one row's codes for a strip of blocks, a column in each lane.
DEVICE void write_strip(u8* page, u32 side, u32 bits, u32 row, u32 first_column, u32 code) {
    u32* run = (u32*)(page + run_offset(side, bits, row, first_column + lane()));
    const u32 index = side == KEYS ? lane() : row % RUN;
    const Field low = low_field(bits, index), high = high_field(3, index);
    const auto placed = [](Field field, u32 value) { return (value & ((1 << field.width) - 1)) << field.shift; };
    if (side == KEYS) {
        // The run is this row's alone.
        u32 own = 0;
        UNROLL for (u32 word = 0; word < 8; word++) {
            if (word >= bits) continue;
            const u32 share = bits == 3 && word == high.word ? placed(high, code >> 2)
                              : word == low.word             ? placed(low, code)
                                                             : 0;
            const u32 whole = __reduce_or_sync(ALL_LANES, share);
            if (lane() == word) own = whole;
        }
        if (lane() < bits) run[lane() * word_step(KEYS)] = own;
        return;
    }
    // Other blocks may be writing other rows' codes in the same words.
    const auto write = [&](Field field, u32 value) {
        atomicAnd(run + field.word * word_step(VALUES), ~placed(field, NONE));
        atomicOr(run + field.word * word_step(VALUES), placed(field, value));
    };
    write(low, code);
    if (bits == 3) write(high, code >> 2);
}

struct PagesParameters {
    u8* start;
    CodecTables tables;
};

// The keys or the values of a layer.
struct Pages {
    u8* start;
    Codec codec;
    u32 page_bytes, stride, columns;
    // A head's values are spread over a window of `strips` strips, which starts on a multiple of
    // `window_step` columns.
    u32 strips, window_step;
    u32 scales_offset, residuals_offset, means_offset, units_offset;
    u32 slot_offset;

    DEVICE Pages(const PagesParameters& given, u32 side)
        : start(given.start),
          codec(given.tables, side),
          page_bytes(OF_SIDE(side, page_bytes)),
          stride(OF_SIDE(side, stride)),
          columns(OF_SIDE(side, columns)),
          strips(OF_SIDE(side, strips)),
          window_step(OF_SIDE(side, window_step)),
          scales_offset(OF_SIDE(side, scales_offset)),
          residuals_offset(OF_SIDE(side, residuals_offset)),
          means_offset(OF_SIDE(side, means_offset)),
          units_offset(OF_SIDE(side, units_offset)),
          slot_offset(OF_SIDE(side, slot_offset)) {}

    DEVICE u8* page(u32 id) const { return start + u64(id) * page_bytes; }
    DEVICE u32 width() const { return STRIP * strips; }

    DEVICE u32 window_start(u32 head) const {
        if (codec.coding.family != BLOCKS) return head * stride;
        return min(head * stride & ~(window_step - 1), columns - width());
    }

    // Where a head starts in its window.
    DEVICE u32 window_offset(u32 head) const { return head * stride - window_start(head); }

    // The offset of the 128 scales, u8 or f16, of the rows that a head has in a column.
    DEVICE u32 row_scales(Coding coding, u32 head, u32 column) const {
        return scales_offset + PAGE_TOKENS * (coding.family == SEALED ? head : 2 * codec.block_of(column));
    }

    // How many scales a row of a head's window has, if they are counted by strip, and which a strip takes.
    DEVICE u32 scale_count() const { return codec.coding.family == BLOCKS ? strips : codec.coding.family == SEALED; }
    DEVICE u32 scale_of_strip(u32 strip) const { return codec.coding.family == BLOCKS ? strip : 0; }

    DEVICE u32 mean(u32 head) const { return means_offset + 2 * head * stride; }
    DEVICE u32 unit(u32 head) const { return units_offset + 4 * head; }

    // Offsets in a slot, of f16 rows.
    DEVICE u32 sink_row(u32 head, u32 row) const {
        return slot_offset + 2 * stride * (head * (SINK_TOKENS + PAGE_TOKENS) + row);
    }
    DEVICE u32 open_row(u32 head, u32 row) const { return sink_row(head, SINK_TOKENS + row); }
};

// The part of a sequence's new tokens that lies in one page.
struct Segment {
    u32 first_token, len, position, slot;
    // A whole page leaves its sequence's open page alone, and uses this spare slot instead.
    u32 spare;
    u32 tables[2];  // by pool: where the sequence's page table starts
    u32 padding;

    DEVICE u32 page_index() const { return position / PAGE_TOKENS; }
};

struct Cache {
    PagesParameters sides[2];
    u8* slots;
    u8* spare_slots;
    const Segment* segments;
    const u32* token_segments;
    const u32* page_tables;
    u32 pool;
    u32 window;  // `NONE` where every position is visible

    static DEVICE u32 slot_bytes() { return CONSTANT(slot_bytes); }
    static DEVICE u32 head_size() { return CONSTANT(head_size); }
    static DEVICE u32 kv_heads() { return CONSTANT(kv_heads); }
    static DEVICE u32 group() { return CONSTANT(group); }  // the query heads of each KV head
    static DEVICE u32 heads() { return kv_heads() * group(); }
    static DEVICE u32 kv_head_of(u32 head) { return DIVIDED(head, group); }
    static DEVICE u32 in_group(u32 head) { return REMAINDER(head, group); }
    DEVICE Pages pages(u32 side) const { return Pages(sides[side], side); }

    DEVICE const u32* page_table(const Segment& segment) const {
        return page_tables + (pool ? segment.tables[1] : segment.tables[0]);
    }

    DEVICE u8* own_page(u32 side, const Segment& segment) const {
        return pages(side).page(page_table(segment)[segment.page_index()]);
    }

    DEVICE u8* sinks_slot(const Segment& segment) const { return slots + u64(segment.slot) * slot_bytes(); }

    DEVICE u8* open_slot(const Segment& segment) const {
        return segment.spare == NONE ? sinks_slot(segment) : spare_slots + u64(segment.spare) * slot_bytes();
    }

    DEVICE u32 kept_query(u32 head, u32 row) const {
        return CONSTANT(queries_offset) + 2 * pages(KEYS).stride * (head * PAGE_TOKENS + row);
    }
    DEVICE u32 first_visible(u32 position) const { return position < window ? 0 : position + 1 - window; }
    DEVICE bool has_sinks() const { return slot_bytes() != 0; }
};
