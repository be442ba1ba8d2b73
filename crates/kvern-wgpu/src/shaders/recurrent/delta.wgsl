// The gated delta rule. Along x are strips of 32 columns of a head's state, and along y the heads.
//
// The strip stays in registers. Each token needs a sum over a column before it can change it, so a
// column belongs to four neighbours in one subgroup, which take its quads of rows in turn.

var<storage> alpha: array<f32>; // [tokens, HEADS]
var<storage> beta: array<f32>;
var<storage> rates: array<f32>; // [HEADS]
var<storage, read_write> states: array<f32>; // [states][HEADS][SIZE][SIZE]
var<storage, read_write> output: array<f32>; // [tokens, HEADS, SIZE]

// For each token: the factors that normalise its query and its key, the decay and the strength.
var<workgroup> token_facts: array<vec4<f32>, CHUNK>;
var<private> state: array<vec4<f32>, OWN_QUADS>;
var<private> next_gates: vec2<f32>; // alpha and beta of token `thread / 4`

fn state_index(index: u32, group: vec3<u32>, quad: u32, row: u32) -> u32 {
    let first_row = (index * HEADS + group.y) * SIZE + 4u * (4u * quad + thread % 4u);
    return (first_row + row) * SIZE + 32u * group.x + thread / 4u;
}

fn over_neighbours(own: f32) -> f32 {
    let pair = own + subgroupShuffleXor(own, 1u);
    return pair + subgroupShuffleXor(pair, 2u);
}

fn fetch(first_token: u32, group: vec3<u32>) {
    let key_head = select(group.y / (HEADS / KEY_HEADS), group.y % KEY_HEADS, IS_TILED);
    query_fetch(first_token, key_head * (SIZE / 4u));
    key_fetch(first_token, (KEY_HEADS + key_head) * (SIZE / 4u));
    value_fetch(first_token, (2u * KEY_HEADS + group.y) * (SIZE / 4u) + 8u * group.x);
    let token = span.first_token + min(first_token + thread / 4u % CHUNK, span.len - 1u);
    next_gates = vec2(alpha[token * HEADS + group.y], beta[token * HEADS + group.y]);
}

fn softplus(x: f32) -> f32 {
    // A logarithm near 1 would lose most of a small tail.
    let tail = exp(-abs(x));
    let series = tail * (1.0 - tail * (0.5 - tail * (1.0 / 3.0 - tail / 4.0)));
    return max(x, 0.0) + select(log(1.0 + tail), series, tail < 0.03);
}

fn measure_tokens(rate: f32, gates: vec2<f32>) {
    let token = thread / 4u % CHUNK;
    var squares = vec2(0.0);
    for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled for speed
        let queries = query_chunk[token][4u * quad + thread % 4u];
        let keys = key_chunk[token][4u * quad + thread % 4u];
        squares += vec2(dot(queries, queries), dot(keys, keys));
    }
    let factors = inverseSqrt(vec2(over_neighbours(squares.x), over_neighbours(squares.y)) + EPSILON);
    if thread == 4u * token {
        token_facts[token] = vec4(factors, exp(rate * softplus(gates.x)), sigmoid(gates.y));
    }
}

// Returns the output of this thread's column.
fn advance(token: u32) -> f32 {
    let facts = token_facts[token];
    var keys: array<vec4<f32>, OWN_QUADS>;
    var sums = vec4(0.0);
    for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
        keys[quad] = key_chunk[token][4u * quad + thread % 4u];
        state[quad] *= facts.z;
        sums = fma(keys[quad], state[quad], sums);
    }
    let recalled = facts.y * over_neighbours(total_of(sums));
    let value = value_chunk[token][thread / 16u][thread / 4u % 4u];
    let change = facts.y * facts.w * (value - recalled);
    sums = vec4(0.0);
    for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
        state[quad] = fma(keys[quad], vec4(change), state[quad]);
        sums = fma(query_chunk[token][4u * quad + thread % 4u], state[quad], sums);
    }
    return facts.x * inverseSqrt(f32(SIZE)) * over_neighbours(total_of(sums));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(subgroup_invocation_id) member: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    thread = subgroup * subgroup_size + member;
    take_span(group.z);
    fetch(0u, group);
    let rate = rates[group.y];
    if span.first_state != ZEROS {
        for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
            for (var row = 0u; row < 4u; row++) { // unrolled for speed
                state[quad][row] = states[state_index(span.first_state, group, quad, row)];
            }
        }
    }
    for (var first = 0u; first < span.len; first += CHUNK) {
        query_place(first, 0.0);
        key_place(first, 0.0);
        value_place(first, 0.0);
        let gates = next_gates;
        workgroupBarrier();
        fetch(first + CHUNK, group);
        measure_tokens(rate, gates);
        workgroupBarrier();
        for (var token = 0u; token < min(CHUNK, span.len - first); token++) {
            let result = advance(token);
            let row = (span.first_token + first + token) * HEADS + group.y;
            if thread % 4u == 0u {
                output[row * SIZE + 32u * group.x + thread / 4u] = result;
            }
        }
        workgroupBarrier();
    }
    for (var quad = 0u; quad < OWN_QUADS; quad++) { // unrolled
        for (var row = 0u; row < 4u; row++) { // unrolled for speed
            states[state_index(span.last_state, group, quad, row)] = state[quad][row];
        }
    }
}
