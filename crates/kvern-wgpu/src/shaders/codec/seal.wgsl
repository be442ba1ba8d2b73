// Seals one head of a page without error feedback, as `PageLayout::seal` does when it has no
// metric. A thread takes a row.

// The best trial's factor from values to levels, and the row's unbiased scale.
fn self_choose() -> vec2<f32> {
    let energy = self_energy();
    let rms = sqrt(energy / f32(SELF_STRIDE));
    var best = vec2(0.0);
    var best_fit = 0.0;
    for (var trial = 0u; trial < TRIAL_COUNT && rms >= 1e-12; trial++) {
        let factor = 1.0 / (SCALE_TRIALS[trial] * rms * SELF_STEP);
        var overlap = 0.0;
        var squares = 0.0;
        for (var strip = 0u; strip < SELF_STRIDE; strip += strip_step()) {
            for (var i = 0u; i < 32u; i++) { // unrolled for speed
                let size = abs(self_row[strip + i]);
                let level = self_nearest(size * factor).x;
                overlap += size * level;
                squares += level * level;
            }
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
    for (var quad = 0u; quad < 8u; quad++) { // unrolled for speed
        var codes = 0u;
        for (var i = 4u * quad; i < 4u * quad + 4u; i++) {
            let row = select(thread / 32u * 32u + i, thread, SELF_IS_KEY);
            codes |= strip_codes[row][select(thread % 32u, i, SELF_IS_KEY)] << (i % 4u * 8u);
        }
        let packed = self_pack(codes, quad);
        words[quad * SELF_LOW_BITS / 8u] |= packed.x;
        words[self_high_word(quad)] |= packed.y;
    }
    for (var word = 0u; word < SELF_BITS; word++) {
        let as_value = (thread / 32u * SELF_BITS + word) * 32u + thread % 32u;
        self_pages[start + select(as_value, word * PAGE_TOKENS + thread, SELF_IS_KEY)] =
            words[word];
    }
}

fn self_seal(page: u32, head: u32, sinks: u32) {
    self_prepare(page, head, sinks);
    let chosen = self_choose();
    row_facts[thread] = chosen.y;
    for (var strip = 0u; strip < SELF_STRIDE / 32u; strip++) {
        for (var i = 0u; i < 32u; i++) { // unrolled for speed
            let y = self_row[32u * strip + i] * chosen.x;
            strip_codes[thread][i] = self_code(y, self_nearest(abs(y)));
        }
        workgroupBarrier();
        self_store_strip(self_strip_start(page, head, strip));
        workgroupBarrier();
    }
    self_store_scales(page, head);
}
