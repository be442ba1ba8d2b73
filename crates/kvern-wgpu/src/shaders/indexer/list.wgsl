// Lists each token's best blocks in ascending order. Along x are the pass's tokens. A workgroup has a
// thread for each value of a byte.

var<storage> scores: array<u32>; // [the pass's tokens, stride]: bits of floats that are 0 or more
var<storage, read_write> lists: array<f32>; // [tokens, BUDGET]

// The lowest score that is chosen, and how many blocks with just that score are.
struct Cut {
    score: u32,
    ties: u32,
}

var<workgroup> bins: array<atomic<u32>, THREADS>;
var<workgroup> shared_cut: Cut;
var<workgroup> counts: array<vec2<u32>, THREADS>; // by thread: its scores above the cut, and on it

// Finds the score a byte at a time, from the highest, by counting those that share the bytes so far.
fn find_cut(start: u32, count: u32) -> Cut {
    var cut = Cut(0u, BUDGET);
    for (var shift = 24u; shift <= 24u; shift -= 8u) {
        atomicStore(&bins[thread], 0u);
        workgroupBarrier();
        for (var block = thread; block < count; block += THREADS) {
            let bin = (scores[start + block] ^ cut.score) >> shift;
            if bin < THREADS {
                atomicAdd(&bins[bin], 1u);
            }
        }
        workgroupBarrier();
        let own = atomicLoad(&bins[thread]);
        var above = 0u;
        for (var bin = thread + 1u; bin < THREADS && own != 0u; bin++) {
            above += atomicLoad(&bins[bin]);
        }
        if above < cut.ties && above + own >= cut.ties {
            shared_cut = Cut(cut.score | (thread << shift), cut.ties - above);
        }
        workgroupBarrier();
        cut = shared_cut;
    }
    return cut;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let token = params.first_token + group.x;
    let count = blocks_at(token);
    if count <= BUDGET {
        for (var entry = thread; entry < BUDGET; entry += THREADS) {
            lists[token * BUDGET + entry] = f32(select(0u, entry, entry < count));
        }
        return;
    }
    let start = group.x * params.stride;
    let cut = find_cut(start, count);

    // Each thread takes a range of the blocks, first to count those that it will list.
    let share = (count + THREADS - 1u) / THREADS;
    let end = min((thread + 1u) * share, count);
    var seen = vec2(0u);
    for (var block = thread * share; block < end; block++) {
        seen += vec2(u32(scores[start + block] > cut.score), u32(scores[start + block] == cut.score));
    }
    counts[thread] = seen;
    workgroupBarrier();
    let has_any = seen.x + seen.y != 0u;
    seen = vec2(0u);
    for (var earlier = 0u; earlier < thread && has_any; earlier++) {
        seen += counts[earlier];
    }
    for (var block = thread * share; block < end; block++) {
        let score = scores[start + block];
        if score > cut.score || (score == cut.score && seen.y < cut.ties) {
            lists[token * BUDGET + seen.x + min(seen.y, cut.ties)] = f32(block);
        }
        seen += vec2(u32(score > cut.score), u32(score == cut.score));
    }
}
