// The COUNT highest values of a row with their columns, and the sum of a softmax over the row.
// A workgroup takes a row.
//
// The COUNT-th highest of the threads' own highest values is a threshold that at least COUNT values
// reach, and seldom many more. Those are listed and ranked. If the list overflows, it gives a higher
// threshold.

struct Params {
    width: u32,
}

var<immediate> params: Params;
var<storage> input: array<u32>; // [rows, width]: the bits of f32 values
var<storage, read_write> output: array<f32>; // [rows, 2 * COUNT + 1]

const ROOM = 1024u;
const INFINITY_KEY = 0xff800000u;
const MINUS_INFINITY_KEY = 0x007fffffu;

// An entry is a value's key and its column.
var<workgroup> entries: array<vec2<u32>, ROOM>;
var<workgroup> ranked: array<vec2<u32>, COUNT>;
var<workgroup> reached: atomic<u32>;
var<workgroup> listed: u32;

// An integer that is in the same order as the values.
fn key_of(bits: u32) -> u32 {
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

fn value_of(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key & 0x7fffffffu, key >= 0x80000000u));
}

fn is_before(entry: vec2<u32>, other: vec2<u32>) -> bool {
    return entry.x > other.x || (entry.x == other.x && entry.y < other.y);
}

// Puts the best COUNT of the first entries in order.
fn rank_entries(count: u32) {
    workgroupBarrier();
    for (var own = thread; own < count; own += THREADS) {
        let entry = entries[own];
        var rank = 0u;
        for (var other = 0u; other < count; other++) {
            rank += u32(is_before(entries[other], entry));
        }
        if rank < COUNT {
            ranked[rank] = entry;
        }
    }
    workgroupBarrier();
}

// The keys of eight of a thread's columns, which are loaded together. Past the row's end they repeat.
fn load_keys(start: u32, first: u32) -> array<u32, 8> {
    var keys: array<u32, 8>;
    for (var i = 0u; i < 8u; i++) { // unrolled
        keys[i] = key_of(input[start + min(first + i * THREADS, params.width - 1u)]);
    }
    return keys;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) thread_id: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(num_subgroups) subgroup_count: u32,
    @builtin(subgroup_invocation_id) member_id: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    take_place(thread_id, subgroup_id, subgroup_count, member_id);
    let start = group.x * params.width;
    // A thread with no column ranks after all others.
    var best = vec2(0u, thread);
    var is_finite = true;
    for (var first = thread; first < params.width; first += 8u * THREADS) {
        let keys = load_keys(start, first);
        for (var i = 0u; i < 8u; i++) { // unrolled
            is_finite = is_finite && keys[i] > MINUS_INFINITY_KEY && keys[i] < INFINITY_KEY;
            if keys[i] > best.x && first + i * THREADS < params.width {
                best = vec2(keys[i], first + i * THREADS);
            }
        }
    }
    entries[thread] = best;
    rank_entries(THREADS);

    // A list that overflows may lack the highest value, so that is taken from the threads' own.
    let highest = value_of(ranked[0].x);
    var sum = 0.0;
    loop {
        let threshold = ranked[COUNT - 1u];
        if thread == 0u {
            atomicStore(&reached, 0u);
        }
        workgroupBarrier();
        sum = 0.0;
        for (var first = thread; first < params.width; first += 8u * THREADS) {
            let keys = load_keys(start, first);
            for (var i = 0u; i < 8u; i++) { // unrolled
                let entry = vec2(keys[i], first + i * THREADS);
                if entry.y < params.width {
                    sum += exp(value_of(entry.x) - highest);
                    if !is_before(threshold, entry) {
                        let index = atomicAdd(&reached, 1u);
                        if index < ROOM {
                            entries[index] = entry;
                        }
                    }
                }
            }
        }
        workgroupBarrier();
        if thread == 0u {
            listed = atomicLoad(&reached);
        }
        let count = workgroupUniformLoad(&listed);
        rank_entries(min(count, ROOM));
        if count <= ROOM {
            break;
        }
    }

    offer_sum(0u, vec4(sum, f32(!is_finite), 0.0, 0.0));
    workgroupBarrier();
    let row = group.x * (2u * COUNT + 1u);
    if thread < COUNT {
        output[row + thread] = value_of(ranked[thread].x);
        output[row + COUNT + thread] = f32(ranked[thread].y);
    }
    if thread == 0u {
        let totals = take_sum(0u);
        output[row + 2u * COUNT] = select(0.0, totals.x, totals.y == 0.0);
    }
}
