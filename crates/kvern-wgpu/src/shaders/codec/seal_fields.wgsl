// The codes and the scales of a sealed page.

var<storage, read_write> self_pages: array<u32>;

// The magnitude nearest to a size, and its index.
fn self_nearest(size: f32) -> vec2<f32> {
    if SELF_BITS == 6u {
        let index = min(floor(size / 4.0), 31.0);
        return vec2(4.0 * index + 2.0, index);
    }
    var nearest = vec2(SELF_LEVELS[0], 0.0);
    for (var i = 0u; i < SELF_CUT_COUNT; i++) { // unrolled
        nearest = select(nearest, vec2(SELF_LEVELS[i + 1u], f32(i + 1u)), size > SELF_CUTS[i]);
    }
    return nearest;
}

fn self_code(value: f32, nearest: vec2<f32>) -> u32 {
    if SELF_BITS == 6u {
        return u32(nearest.y) ^ select(0u, 63u, value < 0.0);
    }
    return u32(nearest.y) | (u32(value < 0.0) << (SELF_BITS - 1u));
}

// One of a run's eight quads of codes, from a byte each to their places: in the word of their low
// bits, and in that of their high ones.
fn self_pack(codes: u32, quad: u32) -> vec2<u32> {
    let low = codes & (0x01010101u * ((1u << SELF_LOW_BITS) - 1u));
    return vec2(low << (quad * SELF_LOW_BITS % 8u),
        ((codes - low) >> SELF_LOW_BITS) << (quad * SELF_HIGH_BITS % 8u));
}

// Which word of the run that second one is. For codes with no high bits, it is any.
fn self_high_word(quad: u32) -> u32 {
    return SELF_LOW_BITS % SELF_BITS + quad * SELF_HIGH_BITS / 8u;
}

// In words.
fn self_strip_start(page: u32, head: u32, strip: u32) -> u32 {
    return (page * SELF_PAGE_BYTES + (head * SELF_STRIDE / 32u + strip) * SELF_STRIP_BYTES) / 4u;
}

// Splits the scales in `row_facts` into a unit, and a byte for each row.
fn self_store_scales(page: u32, head: u32) {
    if thread < PAGE_TOKENS / 4u {
        var largest = 0.0;
        for (var row = 0u; row < PAGE_TOKENS; row++) {
            largest = max(largest, row_facts[row]);
        }
        let unit = largest / 255.0;
        let row = 4u * thread;
        let scales =
            vec4(row_facts[row], row_facts[row + 1u], row_facts[row + 2u], row_facts[row + 3u]);
        let bytes = select(vec4(0u), vec4<u32>(scales / unit + 0.5), unit > 0.0);
        let start = page * (SELF_PAGE_BYTES / 4u);
        self_pages[start + (SELF_SCALES + head * PAGE_TOKENS + row) / 4u] = pack4xU8(bytes);
        self_pages[start + SELF_UNITS / 4u + head] = bitcast<u32>(unit);
    }
}
