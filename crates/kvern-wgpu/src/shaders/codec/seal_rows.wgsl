// Centres and rotates one head of a page. A thread takes a row. The kernel gives
// `self_source(row, column)`, already rounded to f16 and padded with zeros.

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

// Stores the page's mean, and leaves in `self_row` what the codes are to stand for.
fn self_prepare(page: u32, head: u32, sinks: u32) {
    self_centre(sinks);
    let start = (page * SELF_PAGE_BYTES + SELF_MEANS) / 4u + head * SELF_STRIDE / 2u;
    for (var pair = thread; pair < SELF_STRIDE / 2u; pair += THREADS) {
        self_pages[start + pair] = mean_bits[2u * pair] | (mean_bits[2u * pair + 1u] << 16u);
    }
    self_rotate_row();
}

fn self_energy() -> f32 {
    var energy = 0.0;
    for (var column = 0u; column < SELF_STRIDE; column++) {
        energy += self_row[column] * self_row[column];
    }
    return energy;
}
