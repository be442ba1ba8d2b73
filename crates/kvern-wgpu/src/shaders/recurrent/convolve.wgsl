// A short causal convolution. Along x are the columns, and along y a span's tokens.

var<storage> input: array<f32>; // [tokens, WIDTH]
var<storage> taps: array<f32>; // [TAPS, WIDTH]
var<storage, read_write> states: array<f32>; // [states][KEPT, WIDTH]
var<storage, read_write> output: array<f32>; // [tokens, WIDTH]

const KEPT = (TAPS - 1u) * DILATION;

// The rows that the state kept, and then the span's.
fn history(row: u32, column: u32) -> f32 {
    if row >= KEPT {
        return input[(span.first_token + row - KEPT) * WIDTH + column];
    }
    if span.first_state == ZEROS {
        return 0.0;
    }
    return states[(span.first_state * KEPT + row) * WIDTH + column];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    take_span(id.z);
    let column = id.x;
    if column >= WIDTH || id.y >= span.len {
        return;
    }
    var sum = 0.0;
    for (var tap = 0u; tap < TAPS; tap++) { // unrolled for speed
        sum += taps[tap * WIDTH + column] * history(id.y + tap * DILATION, column);
    }
    output[(span.first_token + id.y) * WIDTH + column] = activated(sum);
    for (var row = 0u; row < KEPT && id.y == 0u; row++) {
        states[(span.last_state * KEPT + row) * WIDTH + column] = history(span.len + row, column);
    }
}
