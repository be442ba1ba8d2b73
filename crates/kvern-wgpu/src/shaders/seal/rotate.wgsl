// Rotates the metric as the keys are, in two passes. Each turns the rows, which lie along x, and
// stores them as columns. The first also averages the moments over how far RoPE may turn a query.

var<storage> metric_tables: array<f32>; // starts with [KEY_STRIDE][KEY_STRIDE][cc, cs, ss]
var<storage, read_write> work: array<f32>;

fn entry(i: u32, j: u32) -> f32 {
    return work[work_start + select(FACTORS, METRIC, IS_FIRST) + i * KEY_STRIDE + j];
}

fn averaged(i: u32, j: u32) -> f32 {
    let at = 3u * (i * KEY_STRIDE + j);
    return metric_tables[at] * entry(i, j)
        + metric_tables[at + 1u] * entry(i, partner(j))
        + metric_tables[3u * (j * KEY_STRIDE + i) + 1u] * entry(partner(i), j)
        + metric_tables[at + 2u] * entry(partner(i), partner(j));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    take_work(index, group);
    for (var column = thread; column < KEY_STRIDE; column += THREADS) {
        if IS_FIRST {
            rotating[column] = averaged(group.x, column);
        } else {
            rotating[column] = entry(group.x, column);
        }
    }
    key_rotate(KEY_STRIDE, false);
    let start = work_start + select(METRIC, FACTORS, IS_FIRST) + group.x;
    for (var column = thread; column < KEY_STRIDE; column += THREADS) {
        work[start + column * KEY_STRIDE] = rotating[column];
    }
}
