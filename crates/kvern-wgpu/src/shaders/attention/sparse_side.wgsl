// Reads a block of four positions, four columns at a time, for any cache type. One load has those
// 16 codes on either side: a word holds four neighbours along the summed axis, and four words lie
// side by side across it. A `quad` counts fours of columns from the start of the head's window.

var<storage> self_pages: array<vec4<u32>>;
var<storage> self_halves: array<vec2<u32>>; // the same memory, by fours of 16-bit values

var<workgroup> self_table: array<f32, 16>;

// Needs a barrier before the first block.
fn self_fill_table() {
    if SELF_FAMILY != DENSE && thread < 16u {
        self_table[thread] = SELF_LEVELS[thread];
    }
}

fn self_is_coded(block: Block) -> bool {
    return SELF_FAMILY == BLOCKS || (SELF_FAMILY == SEALED && block.place == IN_PAGE);
}

fn self_has_mean(block: Block) -> bool {
    return SELF_FAMILY == SEALED && block.place == IN_PAGE;
}

fn self_four_halves(block: Block, byte: u32) -> vec4<f32> {
    return from_halves(F16, self_halves[block.page * (SELF_PAGE_BYTES / 8u) + byte / 8u]);
}

fn self_word(block: Block, byte: u32) -> u32 {
    return self_pages[block.page * (SELF_PAGE_BYTES / 16u) + byte / 16u][byte / 4u % 4u];
}

fn self_mean(block: Block, quad: u32) -> vec4<f32> {
    return self_four_halves(block, SELF_MEANS + 2u * (head * SELF_STRIDE + 4u * quad));
}

// Those of the block's rows, in a column of the page.
fn self_scales(block: Block, column: u32) -> vec4<f32> {
    if SELF_FAMILY == SEALED {
        let bytes = bytes_of(self_word(block, SELF_SCALES + head * PAGE_TOKENS + block.row));
        return vec4<f32>(bytes) * bitcast<f32>(self_word(block, SELF_UNITS + 4u * head));
    }
    let stored = self_four_halves(block, SELF_SCALES + 2u * (column / SELF_BLOCK * PAGE_TOKENS + block.row));
    return select(vec4(0.0), stored * SELF_GAIN, vec4(0u, 1u, 2u, 3u) < vec4(block.rows));
}

fn self_look_up(codes: u32) -> vec4<f32> {
    if SELF_BITS >= 6u {
        return grid_levels(SELF_BITS, codes);
    }
    let i = unpack4xU8(codes);
    return vec4(self_table[i.x], self_table[i.y], self_table[i.z], self_table[i.w]);
}

fn self_read_coded(block: Block, column: u32) -> mat4x4<f32> {
    const WORD_STEP = select(8u, PAGE_TOKENS / 4u, SELF_IS_KEY);
    let along = select(block.row, column, SELF_IS_KEY) % 32u / 4u;
    let across = select(block.row / 32u * SELF_BITS * WORD_STEP + column % 32u / 4u, block.row / 4u, SELF_IS_KEY);
    let start = block.page * (SELF_PAGE_BYTES / 16u) + column / 32u * (SELF_STRIP_BYTES / 16u) + across;
    let words = self_pages[start + along * SELF_LOW_BITS / 8u * WORD_STEP];
    var codes = (words >> vec4(along * SELF_LOW_BITS % 8u)) & vec4(0x01010101u * ((1u << SELF_LOW_BITS) - 1u));
    if SELF_HIGH_BITS > 0u {
        let tops = self_pages[start + (SELF_LOW_BITS + along * SELF_HIGH_BITS / 8u) * WORD_STEP];
        let mask = vec4(0x01010101u * ((1u << SELF_HIGH_BITS) - 1u));
        codes |= ((tops >> vec4(along * SELF_HIGH_BITS % 8u)) & mask) << vec4(SELF_LOW_BITS);
    }
    let levels =
        mat4x4(self_look_up(codes.x), self_look_up(codes.y), self_look_up(codes.z), self_look_up(codes.w));
    let scales = self_scales(block, column);
    if SELF_IS_KEY {
        return mat4x4(levels[0] * scales.x, levels[1] * scales.y, levels[2] * scales.z, levels[3] * scales.w);
    }
    return mat4x4(levels[0] * scales, levels[1] * scales, levels[2] * scales, levels[3] * scales);
}

// Rows that are not seen may hold anything, even NaN, so they read as the last that is.
fn self_dense_row(block: Block, index: u32, quad: u32) -> vec4<f32> {
    let row = block.row + min(index, block.rows - 1u);
    if SELF_FAMILY != SEALED {
        let at = ((block.page * KV_HEADS + head) * PAGE_TOKENS + row) * (SELF_STRIDE / 4u) + quad;
        if SELF_FLOAT == F32 {
            return bitcast<vec4<f32>>(self_pages[at]);
        }
        return from_halves(SELF_FLOAT, self_halves[at]);
    }
    if block.place == IN_SINKS {
        return from_halves(F16, slots[self_slot_row(segment.slot, head, row) / 8u + quad]);
    }
    let at = self_slot_row(open_slot(), head, SINK_TOKENS + row) / 8u + quad;
    if is_whole_page() {
        return from_halves(F16, staged[at]);
    }
    return from_halves(F16, slots[at]);
}

// Keys as [row][column] and values as [column][row], still rotated if the block is coded.
fn self_read(block: Block, quad: u32) -> mat4x4<f32> {
    if self_is_coded(block) {
        return self_read_coded(block, self_window_start() + 4u * quad);
    }
    var rows: mat4x4<f32>;
    for (var index = 0u; index < 4u; index++) { // unrolled for speed
        rows[index] = self_dense_row(block, index, quad);
    }
    if SELF_IS_KEY {
        return rows;
    }
    return transpose(rows);
}
