// Products with TOKENS rows of activations, at the speed of memory.
//
// A team of TEAM threads shares four rows of weights, and each thread takes every
// team-th run of them. In the end one thread is left with each row of each token.

var<storage> prepared: array<vec4<u32>>; // [tokens][8][runs], in f32, for dense weights
var<storage> rounded: array<vec4<u32>>; // as `handover.wgsl` leaves them, for quantised ones

const GROUP_ROWS = 4u * THREADS / TEAM;

// For each token, four rows in a vector. Then the tokens' squared activations, four to a vector.
alias Sums = array<vec4<f32>, SUMS>;

// Which run a thread multiplies, and by what.
struct RunPlace {
    run: u32,
    is_inside: bool, // of the row. If not, `run` is the last, and adds nothing.
    start: u32, // the first vector of the first token's activations
    last_token: u32, // of the batch, counted from that token
}

// The sums pass through here in TURNS.
var<workgroup> thread_sums: array<array<vec4<f32>, THREADS / 8u * 9u>, TURN_SUMS>; // padded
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
    for (var turn = 0u; turn < TURNS; turn++) { // unrolled
        if turn > 0u {
            workgroupBarrier();
        }
        for (var i = 0u; i < TURN_SUMS; i++) { // unrolled
            thread_sums[i][thread + thread / 8u] = sums[min(turn * TURN_SUMS + i, SUMS - 1u)];
        }
        workgroupBarrier();
        if thread < min(TURN_SUMS, SUMS - turn * TURN_SUMS) * THREADS / 8u {
            let index = thread / (THREADS / 8u);
            let octet = thread % (THREADS / 8u);
            var sum = vec4(0.0);
            for (var i = 0u; i < 8u; i++) { // unrolled for speed
                sum += thread_sums[index][9u * octet + i];
            }
            octet_sums[turn * TURN_SUMS + index][octet] = sum;
        }
    }
    workgroupBarrier();
    var totals = vec2(0.0);
    let token = own_index();
    if token < TOKENS {
        for (var i = 0u; i < TEAM / 8u; i++) {
            totals.x += octet_sums[token][own_row() / 4u * (TEAM / 8u) + i][own_row() % 4u];
            totals.y += octet_sums[TOKENS + token / 4u][i][token % 4u];
        }
    }
    return totals;
}
