// Gated linear attention, by its plain recurrence, which is exact for gates of 0 and 1. Along x are
// strips of 32 columns of a head's state, and along y the heads.
//
// The strip stays in registers. Threads form 8 lanes of four columns by PARTS parts, which divide
// the rows by quads. The parts' outputs are added up once for a whole chunk of tokens.

var<storage, read_write> states: array<vec4<f32>>; // [states][HEADS][SIZE][SIZE / 4]
var<storage, read_write> output: array<vec4<f32>>; // [tokens, HEADS, SIZE / 4]

var<workgroup> part_sums: array<array<vec4<f32>, THREADS>, CHUNK>;
var<private> state: array<mat4x4<f32>, OWN_QUADS>; // [quad][row of it][column]

fn state_index(index: u32, group: vec3<u32>, quad: u32, row: u32) -> u32 {
    let first_row = (index * HEADS + group.y) * SIZE + 4u * (quad * PARTS + thread / 8u);
    return (first_row + row) * (SIZE / 4u) + 8u * group.x + thread % 8u;
}

fn fetch(first_token: u32, group: vec3<u32>) {
    let start = group.y * (SIZE / 4u);
    query_fetch(first_token, start);
    key_fetch(first_token, start);
    gate_fetch(first_token, start);
    value_fetch(first_token, start + 8u * group.x);
}

fn advance(token: u32) {
    let values = value_chunk[token][thread % 8u];
    var sums = vec4(0.0);
    for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
        let at = quad * PARTS + thread / 8u;
        let gates = gate_chunk[token][at];
        let keys = key_chunk[token][at];
        for (var row = 0u; row < 4u; row++) { // unrolled
            state[quad][row] = fma(state[quad][row], vec4(gates[row]), keys[row] * values);
        }
        sums = multiply_add(state[quad], query_chunk[token][at], sums);
    }
    part_sums[token][thread] = sums;
}

fn store_outputs(first_token: u32, group: vec3<u32>) {
    let token = thread / 8u;
    if token >= min(CHUNK, span.len - first_token) {
        return;
    }
    var sums = vec4(0.0);
    for (var part = 0u; part < PARTS; part++) { // unrolled for speed
        sums += part_sums[token][8u * part + thread % 8u];
    }
    let row = (span.first_token + first_token + token) * HEADS + group.y;
    output[row * (SIZE / 4u) + 8u * group.x + thread % 8u] = SCALE * sums;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    take_span(group.z);
    fetch(0u, group);
    if span.first_state != ZEROS {
        for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
            for (var row = 0u; row < 4u; row++) { // unrolled
                state[quad][row] = states[state_index(span.first_state, group, quad, row)];
            }
        }
    }
    for (var first = 0u; first < span.len; first += CHUNK) {
        // The padding leaves the state as it is.
        query_place(first, 0.0);
        key_place(first, 0.0);
        gate_place(first, 1.0);
        value_place(first, 0.0);
        workgroupBarrier();
        fetch(first + CHUNK, group);
        for (var token = 0u; token < CHUNK; token++) { // unrolled for speed
            advance(token);
        }
        workgroupBarrier();
        store_outputs(first, group);
    }
    for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
        for (var row = 0u; row < 4u; row++) { // unrolled
            states[state_index(span.last_state, group, quad, row)] = state[quad][row];
        }
    }
}
