// SELF_QUADS quads of one input for CHUNK tokens, on their way through registers, where they wait
// while the chunk before is worked on, to workgroup memory.

var<storage> self_input: array<vec4<f32>>; // [tokens, INPUT_QUADS]

var<private> self_next: array<vec4<f32>, SELF_LOADS>;
var<workgroup> self_chunk: array<array<vec4<f32>, SELF_QUADS>, CHUNK>;

// Tokens beyond the span read as its last.
fn self_fetch(first_token: u32, first_quad: u32) {
    for (var i = 0u; i < SELF_LOADS; i++) { // unrolled
        let index = i * THREADS + thread;
        let token = span.first_token + min(first_token + index / SELF_QUADS, span.len - 1u);
        if index < CHUNK * SELF_QUADS {
            self_next[i] = self_input[token * INPUT_QUADS + first_quad + index % SELF_QUADS];
        }
    }
}

// Tokens beyond the span get `padding`.
fn self_place(first_token: u32, padding: f32) {
    for (var i = 0u; i < SELF_LOADS; i++) { // unrolled
        let index = i * THREADS + thread;
        if index < CHUNK * SELF_QUADS {
            self_chunk[index / SELF_QUADS][index % SELF_QUADS] =
                select(vec4(padding), self_next[i], first_token + index / SELF_QUADS < span.len);
        }
    }
}
