// Products with TOKENS rows of activations, at the speed of memory.
//
// A team of `params.team` threads shares four rows of weights, and each thread takes every
// team-th run of them. In the end one thread is left with each row of each token.

var<storage> prepared: array<vec4<u32>>; // [tokens][INPUT_VECTORS][runs]

alias Sums = array<vec4<f32>, TOKENS>; // four rows in a vector

var<workgroup> thread_sums: array<array<vec4<f32>, THREADS / 8u * 9u>, TOKENS>; // padded
var<workgroup> octet_sums: array<array<vec4<f32>, THREADS / 8u>, TOKENS>;

fn load_input(token: u32, run: u32) -> Input {
    let first = min(token, params.tokens - 1u) * INPUT_VECTORS;
    var input: Input;
    for (var i = 0u; i < INPUT_VECTORS; i++) { // unrolled
        input[i] = prepared[(first + i) * params.runs + run];
    }
    return input;
}

// The team's size is a power of two.
fn team_of(index: u32) -> u32 {
    return index >> firstTrailingBit(params.team);
}

fn group_rows() -> u32 {
    return 4u * team_of(THREADS);
}

// The row and the token, within the workgroup's, whose total this thread gets.
fn own_row() -> u32 {
    return thread & (group_rows() - 1u);
}

fn own_token() -> u32 {
    return thread >> firstTrailingBit(group_rows());
}

fn own_total(sums: Sums) -> f32 {
    for (var token = 0u; token < TOKENS; token++) { // unrolled
        thread_sums[token][thread + thread / 8u] = sums[token];
    }
    workgroupBarrier();
    if thread < TOKENS * THREADS / 8u {
        let token = thread / (THREADS / 8u);
        let octet = thread % (THREADS / 8u);
        var sum = vec4(0.0);
        for (var i = 0u; i < 8u; i++) { // unrolled
            sum += thread_sums[token][9u * octet + i];
        }
        octet_sums[token][octet] = sum;
    }
    workgroupBarrier();
    var total = 0.0;
    if own_token() < TOKENS {
        let octets = params.team / 8u;
        for (var i = 0u; i < octets; i++) {
            total += octet_sums[own_token()][own_row() / 4u * octets + i][own_row() % 4u];
        }
    }
    return total;
}
