// Adds the results of a pass to the stream under their weights, in the order of the slots. Along x
// are the columns, and along y the tokens.

var<storage> results: array<f32>; // [pairs, width]
var<storage, read_write> stream: array<f32>; // [tokens, width]

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let column = group.x * THREADS + thread;
    let token = group.y;
    if column >= params.width {
        return;
    }
    var sum = 0.0;
    for (var slot = 0u; slot < params.slots; slot++) {
        let pair = token * params.slots + slot;
        sum = fma(route_of(token, slot).weight, results[pair * params.width + column], sum);
    }
    let at = (params.first_token + token) * params.width + column;
    if ACCUMULATES {
        sum += stream[at];
    }
    stream[at] = sum;
}
