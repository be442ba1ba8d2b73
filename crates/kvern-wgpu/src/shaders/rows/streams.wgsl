// Gates between several residual streams and one row, as `StreamAction` defines them. Along y are
// the rows, and along x the columns, or for `SPREADS` the streams.

var<storage, read_write> streams: array<f32>; // [rows, COUNT, WIDTH]
var<storage> gates: array<f32>; // the same, or [rows, COUNT] when the row is added
var<storage, read_write> row: array<f32>; // [rows, WIDTH]

fn spread(token: u32, stream: u32) {
    let start = (token * COUNT + stream) * WIDTH;
    var share = 0.0;
    for (var column = thread; column < WIDTH; column += THREADS) {
        share += streams[start + column] * gates[start + column];
    }
    offer_sum(0u, vec4(share));
    workgroupBarrier();
    let product = take_sum(0u).x;
    let weight = sigmoid(sign(product) * sqrt(max(abs(product) / sqrt(f32(WIDTH)), LEAST_MATCH)));
    for (var column = thread; column < WIDTH; column += THREADS) {
        streams[start + column] = weight * row[token * WIDTH + column];
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) thread_id: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(num_subgroups) subgroup_count: u32,
    @builtin(subgroup_invocation_id) member_id: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    take_place(thread_id, subgroup_id, subgroup_count, member_id);
    if SPREADS {
        spread(group.y, group.x);
        return;
    }
    let column = group.x * THREADS + thread;
    if column >= WIDTH {
        return;
    }
    var sum = 0.0;
    for (var stream = group.y * COUNT; stream < (group.y + 1u) * COUNT; stream++) {
        let at = stream * WIDTH + column;
        if READS {
            sum += sigmoid(gates[at]) * streams[at];
        } else {
            streams[at] += 2.0 * sigmoid(gates[stream]) * row[group.y * WIDTH + column];
        }
    }
    if READS {
        row[group.y * WIDTH + column] = sum;
    }
}
