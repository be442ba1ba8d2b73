// Looks up tokens: a thread for each run. The rows of other parts of the table are left to them.

var<storage> batch: array<u32>; // starts with the tokens
var<storage, read_write> output: array<f32>; // [tokens, columns]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let run = id.x;
    let token = id.y;
    let row = batch[token] - params.first_part.first_row;
    if run >= params.runs || row >= params.first_part.rows {
        return;
    }
    var values = first_values(first_fetch(row, run), run);
    for (var i = 0u; i < min(32u, params.columns - 32u * run); i++) {
        output[token * params.columns + 32u * run + i] = SCALE * values[i / 4u][i % 4u];
    }
}
