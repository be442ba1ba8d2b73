// Unpacks one step of keys or of values into `cached_cells`, as f16. Threads take octets: eight
// values that lie together both in the cache and there. A line of `cached_cells` is a row, except
// for coded values, where it is a column, as in their pages.

// An octet is eight halves, or else has its codes in x and y.
alias self_Octets = array<vec4<u32>, SELF_LOADS>;

const SELF_PITCH = SELF_WINDOW + PADDING;

// An octet's line, and which of the line's it is. Neighbouring threads read neighbouring memory.
fn self_locate(is_coded: bool, load: u32) -> vec2<u32> {
    let index = min(load * THREADS + thread, STEP / 8u * SELF_WINDOW - 1u);
    if !is_coded {
        return vec2(index / (SELF_WINDOW / 8u), index % (SELF_WINDOW / 8u));
    }
    return select(vec2(index / 128u * 32u + index % 32u, index / 32u % 4u),
        vec2(index % 32u, index / 32u), SELF_IS_KEY);
}

fn self_strip_of(at: vec2<u32>) -> u32 {
    return select(at.x / 32u, at.y / 4u, SELF_IS_KEY);
}

fn self_word(index: u32) -> u32 {
    return self_pages[index / 4u][index % 4u];
}

fn self_fetch_step(tile: Tile, step: u32) -> self_Octets {
    var octets: self_Octets;
    for (var load = 0u; load < SELF_LOADS; load++) { // unrolled for speed
        if self_is_coded(tile) {
            const WORD_STEP = select(32u, PAGE_TOKENS, SELF_IS_KEY);
            let at = self_locate(true, load);
            let strip = min(self_strip_of(at), self_window_columns() / 32u - 1u);
            let run = 4u * self_strip_start(tile.page, strip) + at.x % 32u
                + step * select(SELF_BITS * 32u, STEP, SELF_IS_KEY);
            let low = at.y % 4u * SELF_LOW_BITS / 4u;
            octets[load].x = self_word(run + low * WORD_STEP);
            if SELF_BITS == 3u || SELF_BITS == 8u {
                octets[load].y = self_word(run + select(low + 1u, 2u, SELF_BITS == 3u) * WORD_STEP);
            }
        } else {
            let at = self_locate(false, load);
            let row = STEP * step + at.x;
            octets[load] = vec4(self_half_quad(tile, row, 2u * at.y),
                self_half_quad(tile, row, 2u * at.y + 1u));
        }
    }
    return octets;
}

// The scales of a quad of rows, held to what leaves every value, with its mean, within f16's range.
fn self_safe_scales(tile: Tile, strip: u32, quad: u32) -> vec4<f32> {
    const ROOM = select(LARGEST_HALF, LARGEST_HALF / 2.0, SELF_FAMILY == SEALED && !SELF_IS_KEY);
    if !SELF_WINDOWS_ALIKE && strip >= self_window_columns() / 32u {
        return vec4(0.0);
    }
    return clamp(self_scales(tile, strip, quad), vec4(-ROOM / SELF_TOP), vec4(ROOM / SELF_TOP));
}

fn self_place_codes(tile: Tile, step: u32, at: vec2<u32>, words: vec2<u32>) {
    let codes = self_align(Octet(vec4(words.x), vec4(words.y)), at.y % 4u);
    let strip = self_strip_of(at);
    var mean = 0.0;
    if SELF_FAMILY == SEALED && !SELF_IS_KEY {
        mean = clamp(rotating[at.x], -LARGEST_HALF / 2.0, LARGEST_HALF / 2.0);
    }
    for (var quad = 0u; quad < 2u; quad++) { // unrolled
        let row = STEP * step + select(8u * at.y + 4u * quad, at.x, SELF_IS_KEY);
        var scales = self_safe_scales(tile, strip, row / 4u);
        if SELF_IS_KEY {
            scales = vec4(component(scales, row % 4u));
        }
        let line = at.x * select(STEP + PADDING, SELF_PITCH, SELF_IS_KEY);
        let values = fma(self_levels(codes, quad)[0], scales, vec4(mean));
        cached_put(line + 8u * at.y + 4u * quad, vec4<f16>(values));
    }
}

fn self_place_step(tile: Tile, step: u32, octets: self_Octets) {
    for (var load = 0u; load < SELF_LOADS; load++) { // unrolled for speed
        if load * THREADS + thread < STEP / 8u * SELF_WINDOW {
            if self_is_coded(tile) {
                self_place_codes(tile, step, self_locate(true, load), octets[load].xy);
            } else {
                let at = self_locate(false, load);
                let start = at.x * SELF_PITCH + 8u * at.y;
                cached_put(start, bitcast<vec4<f16>>(octets[load].xy));
                cached_put(start + 4u, bitcast<vec4<f16>>(octets[load].zw));
            }
        }
    }
}
