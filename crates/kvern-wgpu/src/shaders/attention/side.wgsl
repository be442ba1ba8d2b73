// Reads the keys or the values of a tile, for any cache type.

var<storage> self_pages: array<vec4<u32>>;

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

// The word and the two words at a byte offset in a page.
fn self_word(tile: Tile, offset: u32) -> u32 {
    return self_pages[tile.page * (SELF_PAGE_BYTES / 16u) + offset / 16u][offset / 4u % 4u];
}

fn self_pair(tile: Tile, offset: u32) -> vec2<u32> {
    let words = self_pages[tile.page * (SELF_PAGE_BYTES / 16u) + offset / 16u];
    return select(words.xy, words.zw, offset % 16u == 8u);
}

// Four columns of a dense or an open row. Rows beyond the tile may hold anything, even NaN, which
// a weight of zero would not cancel, so they read as its last.
fn self_quad(tile: Tile, wanted_row: u32, quad: u32) -> vec4<f32> {
    let row = min(wanted_row, tile.end_row - 1u);
    var words: vec4<u32>;
    if SELF_FAMILY == SEALED {
        let is_staged = PREFILL && is_whole_page() && !tile.is_sinks;
        let slot = select(segment.slot, segment.first_token / PAGE_TOKENS, is_staged);
        let first = self_slot_row(slot, head, select(SINK_TOKENS, 0u, tile.is_sinks)) / 16u;
        words = open_words(is_staged, first + row * (SELF_STRIDE / 8u) + quad / 2u);
    } else {
        let first = (head * PAGE_TOKENS + row) * (SELF_STRIDE * SELF_BITS / 128u);
        words = self_pages[tile.page * (SELF_PAGE_BYTES / 16u) + first + quad * SELF_BITS / 32u];
    }
    if SELF_FLOAT == F32 {
        return bitcast<vec4<f32>>(words);
    }
    return from_halves(SELF_FLOAT, select(words.xy, words.zw, quad % 2u == 1u));
}

fn self_look_up(codes: u32) -> vec4<f32> {
    if SELF_BITS == 8u {
        return vec4<f32>(unpack4xI8(codes));
    }
    let i = bytes_of(codes);
    return vec4(self_table[i.x], self_table[i.y], self_table[i.z], self_table[i.w]);
}

// The levels of eight steps in one strip of the window. For keys, `lane` counts fours of rows and
// `octet` the strip's columns; for values, the strip's columns and the page's rows.
fn self_levels(tile: Tile, strip: u32, lane: u32, octet: u32) -> Octet {
    const WORD_STEP = select(8u, PAGE_TOKENS / 4u, SELF_IS_KEY);
    let first_strip = self_window_start() / 32u;
    let run = tile.page * (SELF_PAGE_BYTES / 16u) + (first_strip + strip) * (SELF_STRIP_BYTES / 16u)
        + octet / 4u * SELF_BITS * WORD_STEP + lane;
    let mask = vec4(0x01010101u * ((1u << SELF_LOW_BITS) - 1u));
    var levels: Octet;
    for (var i = 0u; i < 2u; i++) { // unrolled
        let quad = octet % 4u * 2u + i;
        let low = quad * SELF_LOW_BITS;
        var codes = (self_pages[run + low / 8u * WORD_STEP] >> vec4(low % 8u)) & mask;
        if SELF_BITS == 3u {
            codes |= ((self_pages[run + 2u * WORD_STEP] >> vec4(quad)) & vec4(0x01010101u)) << vec4(2u);
        }
        levels[i] = mat4x4(self_look_up(codes.x), self_look_up(codes.y), self_look_up(codes.z),
            self_look_up(codes.w));
    }
    return levels;
}

// The scales of four rows in one strip of the window; zero beyond the tile.
fn self_scales(tile: Tile, strip: u32, quad: u32) -> vec4<f32> {
    if SELF_FAMILY == SEALED {
        let bytes = bytes_of(self_word(tile, SELF_SCALES + head * PAGE_TOKENS + 4u * quad));
        return vec4<f32>(bytes) * bitcast<f32>(self_word(tile, SELF_UNITS + 4u * head));
    }
    let block = (self_window_start() + 32u * strip) / SELF_BLOCK;
    let scales = from_halves(F16, self_pair(tile, SELF_SCALES + 2u * block * PAGE_TOKENS + 8u * quad));
    return select(vec4(0.0), scales * SELF_GAIN, 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(tile.end_row));
}

// Four columns of a sealed page's mean.
fn self_mean(tile: Tile, quad: u32) -> vec4<f32> {
    return from_halves(F16, self_pair(tile, SELF_MEANS + 2u * head * SELF_STRIDE + 8u * quad));
}
