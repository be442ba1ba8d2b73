// Products with TOKENS rows of activations, at the speed of memory.
//
// A team of TEAM threads shares four rows of weights, and each thread takes every
// team-th run of them. In the end one thread is left with each row of each token.

var<storage> prepared: array<vec4<u32>>; // [tokens][8][runs], in f32, for dense weights
var<storage> rounded: array<vec4<u32>>; // [tokens][3][runs], in bytes, for quantised ones

const GROUP_ROWS = 4u * THREADS / TEAM;

// For each token, four rows in a vector. One more vector has each token's squared activations.
alias Sums = array<vec4<f32>, SUMS>;

var<workgroup> thread_sums: array<array<vec4<f32>, THREADS / 8u * 9u>, SUMS>; // padded
var<workgroup> octet_sums: array<array<vec4<f32>, THREADS / 8u>, SUMS>;

// The row, within the workgroup's, whose total this thread gets.
fn own_row() -> u32 {
    return thread % GROUP_ROWS;
}

fn own_index() -> u32 {
    return thread / GROUP_ROWS;
}

// The token whose total this thread gets; beyond the batch if it gets none.
fn own_token(group: vec2<u32>) -> u32 {
    return select(params.tokens, group.y * TOKENS + own_index(), own_index() < TOKENS);
}

// The total of this thread's row and token, and that of the token's squared activations.
fn own_totals(sums: Sums) -> vec2<f32> {
    for (var i = 0u; i < SUMS; i++) { // unrolled
        thread_sums[i][thread + thread / 8u] = sums[i];
    }
    workgroupBarrier();
    if thread < SUMS * THREADS / 8u {
        let index = thread / (THREADS / 8u);
        let octet = thread % (THREADS / 8u);
        var sum = vec4(0.0);
        for (var i = 0u; i < 8u; i++) { // unrolled for speed
            sum += thread_sums[index][9u * octet + i];
        }
        octet_sums[index][octet] = sum;
    }
    workgroupBarrier();
    var totals = vec2(0.0);
    if own_index() < TOKENS {
        for (var i = 0u; i < TEAM / 8u; i++) {
            totals.x += octet_sums[own_index()][own_row() / 4u * (TEAM / 8u) + i][own_row() % 4u];
            totals.y += octet_sums[TOKENS][i][own_index()];
        }
    }
    return totals;
}
