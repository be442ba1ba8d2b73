// Gathers the rows of the tokens that want an output.

struct Params {
    width: u32,
    outputs: u32, // where the batch lists them
}

var<immediate> params: Params;
var<storage> batch: array<u32>;
var<storage> input: array<u32>; // [tokens, width]
var<storage, read_write> output: array<u32>; // [outputs, width]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.width {
        let token = batch[params.outputs + id.y];
        output[id.y * params.width + id.x] = input[token * params.width + id.x];
    }
}
