// Hands activations to a matvec, where the kernel that made them has not.

struct Params {
    columns: u32,
    runs: u32,
}

var<immediate> params: Params;
var<storage> input: array<f32>; // [tokens, columns]

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let column = group.x * THREADS + thread;
    let value = input[group.y * params.columns + min(column, params.columns - 1u)];
    offer_activation(thread, value, norm_weight(column, params.columns));
    hand_over(handed_row(group.y, params.runs), params.runs, group.x * THREADS / 32u, THREADS / 32u);
}
