// Centres and rotates one head of a page. A thread takes a row, a strip of 32 columns at a time.
// The kernel gives `self_source(row, column)`, already rounded to f16 and padded with zeros.

var<private> self_row: array<f32, SELF_STRIDE>;

fn self_energy() -> f32 {
    var energy = 0.0;
    for (var strip = 0u; strip < SELF_STRIDE; strip += strip_step()) {
        for (var i = 0u; i < 32u; i++) { // unrolled for speed
            energy += self_row[strip + i] * self_row[strip + i];
        }
    }
    return energy;
}

// Leaves the row in `self_row`, and the page's mean in `mean_bits`.
fn self_find_mean(sinks: u32) {
    for (var strip = 0u; strip < SELF_STRIDE; strip += strip_step()) {
        for (var i = 0u; i < 32u; i++) { // unrolled for speed
            self_row[strip + i] = self_source(thread, strip + i);
        }
    }
    let weight = select(1.0 / (self_energy() + 1e-12), 1.0, SELF_IS_KEY);
    row_facts[thread] = select(weight, 0.0, thread < sinks);
    workgroupBarrier();
    for (var column = thread; column < SELF_STRIDE; column += THREADS) {
        var sums = vec2(0.0);
        for (var first = 0u; first < PAGE_TOKENS; first += strip_step()) {
            for (var i = 0u; i < 32u; i++) { // unrolled for speed
                sums += row_facts[first + i] * vec2(self_source(first + i, column), 1.0);
            }
        }
        mean_bits[column] = to_f16(sums.x / sums.y);
    }
    workgroupBarrier();
}

// Subtracts the mean, and does the part of the rotation that stays within a strip.
fn self_turn_strip(strip: u32, is_sink: bool) {
    var values: array<f32, 32>;
    for (var i = 0u; i < 32u; i++) { // unrolled for speed
        let centred = self_row[strip + i] - from_f16(mean_bits[strip + i]);
        values[i] = select(centred, 0.0, is_sink) * self_factor(strip + i);
    }
    for (var stage = 0u; stage < 5u; stage++) { // unrolled for speed
        for (var pair = 0u; pair < 16u; pair++) { // unrolled for speed
            let low = 2u * pair - pair % (1u << stage);
            let high = values[low + (1u << stage)];
            values[low + (1u << stage)] = values[low] - high;
            values[low] += high;
        }
    }
    for (var i = 0u; i < 32u; i++) { // unrolled for speed
        self_row[strip + i] = values[i];
    }
}

fn self_mix_strips(low: u32, high: u32) {
    var pairs: array<vec2<f32>, 32>;
    for (var i = 0u; i < 32u; i++) { // unrolled for speed
        pairs[i] = vec2(self_row[low + i], self_row[high + i]);
    }
    for (var i = 0u; i < 32u; i++) { // unrolled for speed
        self_row[low + i] = pairs[i].x + pairs[i].y;
        self_row[high + i] = pairs[i].x - pairs[i].y;
    }
}

// Stores the page's mean, and leaves in `self_row` what the codes are to stand for.
fn self_prepare(page: u32, head: u32, sinks: u32) {
    self_find_mean(sinks);
    let start = (page * SELF_PAGE_BYTES + SELF_MEANS) / 4u + head * SELF_STRIDE / 2u;
    for (var pair = thread; pair < SELF_STRIDE / 2u; pair += THREADS) {
        self_pages[start + pair] = mean_bits[2u * pair] | (mean_bits[2u * pair + 1u] << 16u);
    }
    for (var strip = 0u; strip < SELF_STRIDE; strip += strip_step()) {
        self_turn_strip(strip, thread < sinks);
    }
    for (var distance = 32u; distance < SELF_ROTATION_BLOCK; distance *= 2u) {
        for (var pair = 0u; pair < SELF_STRIDE / 2u; pair += strip_step()) {
            let low = 2u * pair - (pair & (distance - 1u));
            self_mix_strips(low, low + distance);
        }
    }
}
