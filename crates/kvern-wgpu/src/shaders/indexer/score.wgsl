// Scores blocks, a thread for each, for four tokens at a time. Along x are the blocks, and along y
// the pass's fours of tokens.

var<storage> queries: array<f32>; // [tokens, HEADS, SIZE]
var<storage> stored: array<vec2<u32>>; // [pages, PAGE_BLOCKS, SIZE / 4]: fours of f16
var<storage, read_write> scores: array<f32>; // [the pass's tokens, stride]

var<workgroup> head_queries: array<vec4<f32>, SIZE>; // [dimension][token]

// A key's scores for the tokens from `first`, of which those from `end` repeat the last.
fn score(key: u32, first: u32, end: u32) -> vec4<f32> {
    let starts = min(first + vec4(0u, 1u, 2u, 3u), vec4(end - 1u)) * HEADS * SIZE;
    var total = vec4(0.0);
    for (var head = 0u; head < HEADS; head++) {
        workgroupBarrier();
        for (var dimension = thread; dimension < SIZE; dimension += THREADS) {
            let at = starts + head * SIZE + dimension;
            head_queries[dimension] = vec4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
        }
        workgroupBarrier();
        var sums = vec4(0.0);
        for (var at = 0u; at < SIZE; at += 4u) {
            let four =
                mat4x4(head_queries[at], head_queries[at + 1u], head_queries[at + 2u], head_queries[at + 3u]);
            sums = multiply_add(four, from_halves(F16, stored[(key * SIZE + at) / 4u]), sums);
        }
        total += max(sums, vec4(0.0));
    }
    // Scores are ranked by their bits, in which a zero's sign would count.
    return abs(total);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    var first = params.first_token + 4u * group.y;
    let end = min(first + 4u, params.end_token);
    while first < end {
        // The tokens of one sequence share their keys.
        var stop = first + 1u;
        while stop < end && batch[params.tables + stop] == batch[params.tables + first] {
            stop += 1u;
        }
        let blocks = blocks_at(stop - 1u);
        if blocks > max(BUDGET, group.x * THREADS) {
            let block = group.x * THREADS + thread;
            let found = score(key_of(first, min(block, blocks - 1u)), first, stop);
            for (var token = first; token < stop && block < blocks; token++) {
                scores[(token - params.first_token) * params.stride + block] = component(found, token - first);
            }
        }
        first = stop;
    }
}
