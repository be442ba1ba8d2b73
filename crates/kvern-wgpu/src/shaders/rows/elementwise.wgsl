// activation(input) * SCALE * factor + addend. Along x are the columns, and along y the rows.

struct Params {
    width: u32,
    input_width: u32,
    // Which of the input's columns are read, as in `Columns`.
    offset: u32,
    run: u32,
    step: u32,
    repeats: u32,
    rows: u32,
}

var<immediate> params: Params;
var<storage> input: array<f32>; // [rows, input_width]
var<storage> factor: array<f32>; // [rows, width]
var<storage> addend: array<f32>;
var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let column = group.x * THREADS + thread;
    var value = 0.0;
    if column < params.width {
        let source =
            params.offset + column / params.run / params.repeats * params.step + column % params.run;
        let at = group.y * params.width + column;
        value = activated(input[group.y * params.input_width + source]) * SCALE;
        if HAS_FACTOR {
            value *= factor[at];
        }
        if HAS_ADDEND {
            value += addend[at];
        }
        output[at] = value;
    }
    if HANDS_OVER && params.rows <= HANDED_TOKENS {
        offer_activation(thread, value, norm_weight(column, params.width));
        let runs = params.width / 32u;
        hand_over(handed_row(group.y, runs), runs, group.x * THREADS / 32u, THREADS / 32u);
    }
}
