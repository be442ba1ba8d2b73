// The second moments of a page's queries, each turned on to the page's last position. Along x are
// eights of the matrix's rows.

// `MetricTables`: [KEY_STRIDE][KEY_STRIDE][3] products, and then [PAGE_TOKENS][PAIRS][cos, sin].
var<storage> metric_tables: array<f32>;
var<storage, read_write> work: array<f32>;

var<workgroup> own_columns: array<mat2x4<f32>, PAGE_TOKENS>;

fn turned(row: u32, column: u32) -> f32 {
    let start = kept_query_row(row);
    let is_turned = column < 2u * PAIRS;
    let pair = select(0u, min(column, partner(column)), is_turned);
    let angle = 3u * KEY_STRIDE * KEY_STRIDE + 2u * (row * PAIRS + pair);
    let own = open_value(start, column);
    if PAIRS == 0u {
        return own;
    }
    let other = open_value(start, partner(column)) * select(1.0, -1.0, column < PAIRS);
    return select(own, own * metric_tables[angle] + other * metric_tables[angle + 1u], is_turned);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    take_work(index, group);
    var own: mat2x4<f32>;
    for (var i = 0u; i < 8u; i++) { // unrolled for speed
        own[i / 4u][i % 4u] = turned(thread, 8u * group.x + i);
    }
    own_columns[thread] = own;
    workgroupBarrier();
    for (var column = thread; column < KEY_STRIDE; column += THREADS) {
        var sums = mat2x4<f32>();
        for (var first = 0u; first < PAGE_TOKENS; first += 16u) {
            for (var i = 0u; i < 16u; i++) { // unrolled for speed
                sums += own_columns[first + i] * turned(first + i, column);
            }
        }
        for (var i = 0u; i < 8u; i++) { // unrolled for speed
            work[work_start + METRIC + (8u * group.x + i) * KEY_STRIDE + column] =
                sums[i / 4u][i % 4u];
        }
    }
}
