// Readies the keys and their metric for `encode.wgsl`.

var<storage, read_write> work: array<f32>;

var<workgroup> diagonal: array<f32, KEY_STRIDE>;
// The pivot's row, for even and for odd steps, after room for reads that start before it.
var<workgroup> pivot_rows: array<array<f32, 32u + THREADS>, 2>;

fn prepare_keys(sinks: u32) {
    key_prepare(own_page(), head, sinks);
    for (var strip = 0u; strip < KEY_STRIDE; strip += strip_step()) {
        let start = work_start + ROWS + strip * PAGE_TOKENS + 4u * thread;
        for (var i = 0u; i < 32u; i++) { // unrolled for speed
            work[start + i / 4u * 4u * PAGE_TOKENS + i % 4u] = key_row[strip + i];
        }
    }
    work[work_start + SPREADS + thread] = sqrt(key_energy() / f32(KEY_STRIDE));
}

// What brings the mean of the metric's diagonal to 1.
fn metric_normaliser() -> f32 {
    for (var i = thread; i < KEY_STRIDE; i += THREADS) {
        diagonal[i] = work[work_start + METRIC + i * (KEY_STRIDE + 1u)];
    }
    workgroupBarrier();
    var trace = 0.0;
    for (var i = 0u; i < KEY_STRIDE; i++) {
        trace += diagonal[i];
    }
    return select(0.0, f32(KEY_STRIDE) / trace, trace > 1e-30 * f32(KEY_STRIDE));
}

// Factors one diagonal block of the metric as Lᵀ·W·L, from its last row up. L is lower triangular
// with ones on its diagonal, and is stored with the diagonal matrix W in their place.
//
// A thread holds a column, by quads from the last. The quads move down as they are used, so the
// pivot is always in the first, and all of them stay in registers.
fn factor(block: u32) {
    let normaliser = metric_normaliser();
    let column = min(thread, METRIC_BLOCK - 1u);
    let corner = work_start + METRIC + block * METRIC_BLOCK * (KEY_STRIDE + 1u) + column;
    var held: array<vec4<f32>, METRIC_QUADS + 1u>;
    for (var i = 0u; i < METRIC_BLOCK; i++) { // unrolled for speed
        held[METRIC_QUADS - 1u - i / 4u][i % 4u] =
            work[corner + i * KEY_STRIDE] * normaliser + select(0.0, DAMPING, i == column);
    }

    let start = work_start + FACTORS + block * METRIC_BLOCK * METRIC_BLOCK;
    for (var step = 0u; step < METRIC_BLOCK; step++) {
        let row = METRIC_BLOCK - 1u - step;
        let entry = component(held[0], row % 4u);
        pivot_rows[step % 2u][32u + thread] = entry;
        workgroupBarrier();
        // Every pivot is at least the damping, apart from rounding.
        let pivot = max(pivot_rows[step % 2u][32u + row], DAMPING / 2.0);
        let ratio = select(0.0, entry / pivot, column < row);
        if thread < METRIC_BLOCK {
            work[start + 4u * (column / 4u * METRIC_BLOCK + row) + column % 4u] =
                select(ratio, pivot, column == row);
        }
        for (var strip = 0u; strip < METRIC_STRIPS; strip++) { // unrolled for speed
            if 32u * strip <= row {
                for (var i = 0u; i < 8u; i++) { // unrolled for speed
                    let at = 32u + 4u * (row / 4u - 8u * strip - i);
                    let above = &pivot_rows[step % 2u];
                    held[8u * strip + i] -= ratio
                        * vec4(above[at], above[at + 1u], above[at + 2u], above[at + 3u]);
                }
            }
        }
        if row % 4u == 0u {
            for (var i = 0u; i < METRIC_QUADS; i++) { // unrolled for speed
                held[i] = held[i + 1u];
            }
        }
    }
}

// Job 0 is the keys, and the others are the metric's blocks.
fn key_job(index: u32, group: vec3<u32>, job: u32, sinks: u32) {
    take_work(index, group);
    if job == 0u {
        prepare_keys(sinks);
    } else {
        factor(job - 1u);
    }
}
