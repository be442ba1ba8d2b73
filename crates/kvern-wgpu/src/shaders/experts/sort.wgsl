// Sorts a pass's pairs by expert, and cuts each expert's into tiles. A workgroup finds those of one
// expert, and a thread looks through every THREADS-th token, so the order is always the same.
//
// Where `before` pairs have an earlier expert, an expert's tiles start at
// `before / TILE_TOKENS + expert`. That leaves a few unused, but no workgroup waits for another.

var<storage, read_write> order: array<u32>; // [pairs]
var<storage, read_write> tiles: array<Tile>; // [pairs / TILE_TOKENS + experts]

// For each thread: its pairs with an earlier expert, and with this one.
var<workgroup> counts: array<vec2<u32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let expert = group.x;
    var own = vec2(0u);
    for (var token = thread; token < params.tokens; token += THREADS) {
        for (var slot = 0u; slot < params.slots; slot++) {
            let other = route_of(token, slot).expert;
            own += vec2<u32>(vec2(other < expert, other == expert));
        }
    }
    counts[thread] = own;
    workgroupBarrier();

    var before = 0u;
    var count = 0u;
    var of_earlier_threads = 0u;
    for (var i = 0u; i < THREADS; i++) {
        before += counts[i].x;
        count += counts[i].y;
        of_earlier_threads += select(0u, counts[i].y, i < thread);
    }
    var place = before + of_earlier_threads;
    for (var token = thread; token < params.tokens && own.y > 0u; token += THREADS) {
        for (var slot = 0u; slot < params.slots; slot++) {
            if route_of(token, slot).expert == expert {
                order[place] = token * params.slots + slot;
                place += 1u;
            }
        }
    }

    let first_tile = before / TILE_TOKENS + expert;
    let end_tile = (before + count) / TILE_TOKENS + expert + 1u;
    for (var tile = first_tile + thread; tile < end_tile; tile += THREADS) {
        let skipped = min((tile - first_tile) * TILE_TOKENS, count);
        tiles[tile] = Tile(expert, before + skipped, min(count - skipped, TILE_TOKENS));
    }
}
