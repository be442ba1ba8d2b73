// RMS normalisation of runs of columns. Along y are a row's runs, and along z the rows. Where rows
// are few, the workgroups along x share a run, and each measures all of it.

struct Params {
    width: u32,
    run: u32,
    epsilon: f32,
    rows: u32,
}

var<immediate> params: Params;
var<storage> input: array<f32>; // [rows, width]
var<storage> norm: array<f32>; // [WEIGHT_RUNS, run]
var<storage, read_write> output: array<f32>; // [rows, width]

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) thread_id: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(num_subgroups) subgroup_count: u32,
    @builtin(subgroup_invocation_id) member_id: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
) {
    take_place(thread_id, subgroup_id, subgroup_count, member_id);
    let first = group.y * params.run;
    let start = group.z * params.width + first;
    var squares = 0.0;
    for (var column = thread; column < params.run; column += 8u * THREADS) {
        for (var i = 0u; i < 8u; i++) { // unrolled for speed
            let value = input[start + min(column + i * THREADS, params.run - 1u)];
            squares += select(0.0, value * value, column + i * THREADS < params.run);
        }
    }
    offer_sum(0u, vec4(squares));
    workgroupBarrier();
    let factor = inverseSqrt(take_sum(0u).x / f32(params.run) + params.epsilon);

    var value = 0.0;
    let own = group.x * THREADS;
    for (var column = own + thread; column < params.run; column += groups.x * THREADS) {
        value = input[start + column] * factor * norm[group.y % WEIGHT_RUNS * params.run + column];
        if ACCUMULATES {
            value += output[start + column];
        }
        output[start + column] = value;
    }
    if HANDS_OVER && params.rows <= HANDED_TOKENS {
        offer_activation(thread, value, norm_weight(first + own + thread, params.width));
        let runs = params.width / 32u;
        let count = min(THREADS, params.run - own) / 32u;
        hand_over(handed_row(group.z, runs), runs, (first + own) / 32u, count);
    }
}
