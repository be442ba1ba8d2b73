// Reads the keys or the values of a tile, for any cache type.

var<storage> self_pages: array<vec4<u32>>;
var<storage> self_halves: array<vec2<u32>>; // the same memory, by fours of 16-bit values

// At most 16 entries, each in its own bank, so lookups never conflict.
var<workgroup> self_table: array<f32, 16>;

// Needs a barrier before the first tile.
fn self_fill_table() {
    if SELF_FAMILY != DENSE && thread < 16u {
        self_table[thread] = SELF_LEVELS[thread];
    }
}

fn self_is_coded(tile: Tile) -> bool {
    return SELF_FAMILY == BLOCKS || (SELF_FAMILY == SEALED && !tile.is_open);
}

fn self_has_mean(tile: Tile) -> bool {
    return SELF_FAMILY == SEALED && !tile.is_open;
}

// Where four columns of a dense row lie, in quads. Rows beyond the tile may hold anything, even NaN,
// which a weight of zero would not cancel, so they read as its last.
fn self_dense_quad(tile: Tile, row: u32, quad: u32) -> u32 {
    return ((tile.page * KV_HEADS + head) * PAGE_TOKENS + min(row, tile.end_row - 1u))
        * (SELF_STRIDE / 4u) + quad;
}

// Four 16-bit columns of a dense or an open row.
fn self_half_quad(tile: Tile, row: u32, quad: u32) -> vec2<u32> {
    if SELF_FAMILY != SEALED {
        return self_halves[self_dense_quad(tile, row, quad)];
    }
    let is_staged = PREFILL && is_whole_page() && !tile.is_sinks;
    let slot = select(segment.slot, open_slot(), is_staged);
    let first = self_slot_row(slot, head, select(SINK_TOKENS, 0u, tile.is_sinks)) / 8u;
    return open_words(is_staged, first + min(row, tile.end_row - 1u) * (SELF_STRIDE / 4u) + quad);
}

fn self_quad(tile: Tile, row: u32, quad: u32) -> vec4<f32> {
    if SELF_FLOAT == F32 {
        return bitcast<vec4<f32>>(self_pages[self_dense_quad(tile, row, quad)]);
    }
    return from_halves(SELF_FLOAT, self_half_quad(tile, row, quad));
}

// Where a strip of the window starts, in vectors.
fn self_strip_start(page: u32, strip: u32) -> u32 {
    let first_strip = self_window_start() / 32u;
    return page * (SELF_PAGE_BYTES / 16u) + (first_strip + strip) * (SELF_STRIP_BYTES / 16u);
}

// Four lanes' codes for 32 steps.
alias self_Run = array<vec4<u32>, SELF_RUN_WORDS>;

// A run in one strip of the window. For keys, `lane` counts fours of rows and `run` is 0. For
// values, `lane` counts fours of the strip's columns and `run` the page's rows.
fn self_fetch(page: u32, strip: u32, lane: u32, run: u32) -> self_Run {
    const WORD_STEP = select(8u, PAGE_TOKENS / 4u, SELF_IS_KEY);
    let start = self_strip_start(page, strip) + run * SELF_BITS * WORD_STEP + lane;
    var words: self_Run;
    for (var i = 0u; i < SELF_RUN_WORDS; i++) { // unrolled
        words[i] = self_pages[start + i * WORD_STEP];
    }
    return words;
}

fn self_look_up(codes: u32) -> vec4<f32> {
    if SELF_BITS >= 6u {
        return grid_levels(SELF_BITS, codes);
    }
    let i = unpack4xU8(codes);
    return vec4(self_table[i.x], self_table[i.y], self_table[i.z], self_table[i.w]);
}

// The words of a run that hold eight steps. Indexing would move the run out of registers.
fn self_octet(words: self_Run, octet: u32) -> Octet {
    var chosen = Octet(words[0], words[SELF_RUN_WORDS - 1u]);
    for (var i = 0u; i < SELF_LOW_BITS; i++) { // unrolled
        chosen[0] = select(chosen[0], words[i], octet * SELF_LOW_BITS / 4u == i);
        chosen[1] = select(chosen[1], words[i], SELF_BITS == 8u && 2u * octet + 1u == i);
    }
    if SELF_BITS == 6u {
        chosen[1] = select(chosen[1], words[SELF_RUN_WORDS - 2u], octet < 2u);
    }
    return self_align(chosen, octet);
}

// Brings an octet's codes to the low bits of their bytes.
fn self_align(words: Octet, octet: u32) -> Octet {
    return Octet(words[0] >> vec4(octet * 2u * SELF_LOW_BITS % 8u),
        words[1] >> vec4(octet * 2u * SELF_HIGH_BITS % 8u));
}

// The first or the second quad of steps: [lane][step].
fn self_levels(words: Octet, quad: u32) -> mat4x4<f32> {
    let mask = 0x01010101u * ((1u << SELF_LOW_BITS) - 1u);
    var codes = (words[0] >> vec4(quad * SELF_LOW_BITS % 8u)) & vec4(mask);
    if SELF_BITS == 3u {
        codes |= (words[1] << vec4(2u - quad)) & vec4(0x04040404u);
    } else if SELF_BITS == 6u {
        codes |= (words[1] << vec4(4u - 2u * quad)) & vec4(0x30303030u);
    } else if SELF_BITS == 8u {
        codes = select(words[0], words[1], quad == 1u);
    }
    return mat4x4(self_look_up(codes.x), self_look_up(codes.y), self_look_up(codes.z),
        self_look_up(codes.w));
}
