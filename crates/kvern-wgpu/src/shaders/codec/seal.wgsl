// Seals one head of a page, as `PageLayout::seal` does under the plain metric. A thread takes a
// row. The kernel gives `self_source(row, column)`, already rounded to f16 and padded with zeros.

var<storage, read_write> self_pages: array<u32>;

var<private> self_row: array<f32, SELF_STRIDE>;

// Leaves the row less the page's mean in `self_row`, and the mean in `mean_bits`.
fn self_centre(sinks: u32) {
    var energy = 0.0;
    for (var column = 0u; column < SELF_STRIDE; column++) {
        let value = self_source(thread, column);
        self_row[column] = value;
        energy += value * value;
    }
    row_facts[thread] = select(1.0 / (energy + 1e-12), 1.0, SELF_IS_KEY);
    workgroupBarrier();
    for (var column = thread; column < SELF_STRIDE; column += THREADS) {
        var sums = vec2(0.0);
        for (var row = sinks; row < PAGE_TOKENS; row++) {
            sums += row_facts[row] * vec2(self_source(row, column), 1.0);
        }
        mean_bits[column] = to_f16(sums.x / sums.y);
    }
    workgroupBarrier();
    for (var column = 0u; column < SELF_STRIDE; column++) {
        self_row[column] =
            select(self_row[column] - from_f16(mean_bits[column]), 0.0, thread < sinks);
    }
}

fn self_rotate_row() {
    for (var column = 0u; column < SELF_STRIDE; column++) {
        self_row[column] *= self_factor(column);
    }
    for (var distance = 1u; distance < SELF_ROTATION_BLOCK; distance *= 2u) {
        for (var pair = 0u; pair < SELF_STRIDE / 2u; pair++) {
            let low = 2u * pair - (pair & (distance - 1u));
            let a = self_row[low];
            let b = self_row[low + distance];
            self_row[low] = a + b;
            self_row[low + distance] = a - b;
        }
    }
}

// The magnitude nearest to a size, and its index.
fn self_nearest(size: f32) -> vec2<f32> {
    var nearest = vec2(SELF_LEVELS[0], 0.0);
    for (var i = 0u; i < SELF_CUT_COUNT; i++) { // unrolled
        nearest = select(nearest, vec2(SELF_LEVELS[i + 1u], f32(i + 1u)), size > SELF_CUTS[i]);
    }
    return nearest;
}

// The best trial's factor from values to levels, and the row's unbiased scale.
fn self_choose() -> vec2<f32> {
    var energy = 0.0;
    for (var column = 0u; column < SELF_STRIDE; column++) {
        energy += self_row[column] * self_row[column];
    }
    let rms = sqrt(energy / f32(SELF_STRIDE));
    var best = vec2(0.0);
    var best_fit = 0.0;
    for (var trial = 0u; trial < TRIAL_COUNT && rms >= 1e-12; trial++) {
        let factor = 1.0 / (SCALE_TRIALS[trial] * rms * SELF_STEP);
        var overlap = 0.0;
        var squares = 0.0;
        for (var column = 0u; column < SELF_STRIDE; column++) {
            let size = abs(self_row[column]);
            let level = self_nearest(size * factor).x;
            overlap += size * level;
            squares += level * level;
        }
        let fit = overlap * inverseSqrt(squares);
        if fit > best_fit {
            best = vec2(factor, energy / overlap);
            best_fit = fit;
        }
    }
    return best;
}

// Packs `strip_codes` into the strip at word `start`. A thread takes a run.
fn self_store_strip(start: u32) {
    var words = array<u32, SELF_BITS>();
    for (var i = 0u; i < 32u; i++) {
        let row = select(thread / 32u * 32u + i, thread, SELF_IS_KEY);
        let code = strip_codes[row][select(thread % 32u, i, SELF_IS_KEY)];
        let low = i / 4u * SELF_LOW_BITS;
        words[low / 8u] |= (code % (1u << SELF_LOW_BITS)) << (i % 4u * 8u + low % 8u);
        words[SELF_BITS - 1u] |= (code >> SELF_LOW_BITS) << (i % 4u * 8u + i / 4u);
    }
    for (var word = 0u; word < SELF_BITS; word++) {
        let as_value = (thread / 32u * SELF_BITS + word) * 32u + thread % 32u;
        self_pages[start + select(as_value, word * PAGE_TOKENS + thread, SELF_IS_KEY)] =
            words[word];
    }
}

fn self_seal(page: u32, head: u32, sinks: u32) {
    let start = page * (SELF_PAGE_BYTES / 4u);
    self_centre(sinks);
    for (var pair = thread; pair < SELF_STRIDE / 2u; pair += THREADS) {
        let word = mean_bits[2u * pair] | (mean_bits[2u * pair + 1u] << 16u);
        self_pages[start + SELF_MEANS / 4u + head * SELF_STRIDE / 2u + pair] = word;
    }
    self_rotate_row();
    let chosen = self_choose();
    row_facts[thread] = chosen.y;

    for (var strip = 0u; strip < SELF_STRIDE / 32u; strip++) {
        for (var i = 0u; i < 32u; i++) {
            let y = self_row[32u * strip + i] * chosen.x;
            strip_codes[thread][i] =
                u32(self_nearest(abs(y)).y) | (u32(y < 0.0) << (SELF_BITS - 1u));
        }
        workgroupBarrier();
        self_store_strip(start + (head * SELF_STRIDE / 32u + strip) * (SELF_STRIP_BYTES / 4u));
        workgroupBarrier();
    }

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
        self_pages[start + (SELF_SCALES + head * PAGE_TOKENS + row) / 4u] = pack4xU8(bytes);
        self_pages[start + SELF_UNITS / 4u + head] = bitcast<u32>(unit);
    }
}
