// Attention for a few tokens. A workgroup takes four queries of one KV head through its split of
// the tiles, so each code is unpacked once for all four. `float_runs.wgsl` or `half_runs.wgsl` has
// the products over codes.
//
// Its threads form 32 lanes by 4 parts, and the parts divide the axis that is summed over: the
// columns of the keys, and the rows of the values.

var<storage> rotated: array<vec4<f32>>; // [KV_HEADS][params.queries][QUERY_COLUMNS / 4]

// Threads use plain columns eight entries apart, so each eight are padded, where 32 KiB have room.
const OCTET_PITCH = select(9u, 8u, KEY_ROTATED_COLUMNS + KEY_PLAIN_COLUMNS > 768u);
var<workgroup> queries: array<vec4<f32>, KEY_ROTATED_COLUMNS + KEY_PLAIN_COLUMNS / 8u * OCTET_PITCH>;
// In turn the parts' sums, as [part][of the four][lane], and the rows' weights, which are `padded`.
var<workgroup> exchange: array<vec4<f32>, 4u * 4u * 32u>;

// The weighted sums of values: [128 columns][of the lane's four][query].
var<private> value_sums: array<mat4x4<f32>, VALUE_PANELS>;
// For sealed values, those of the f16 rows and the means, as `total_sums` gives them.
var<private> plain_totals: array<vec4<f32>, VALUE_PANELS>;

var<private> positions: vec4<u32>; // of the queries
var<private> highest: vec4<f32>; // their scores so far
var<private> row_weight: vec4<f32>; // the total of this thread's weights

// Fetched a tile ahead, so that arithmetic covers the wait.
var<private> next_keys: key_Run; // the thread's first run
var<private> next_key_facts: key_Facts;
var<private> next_values: value_Run;
var<private> next_value_facts: value_Facts;

fn open_words(is_staged: bool, index: u32) -> vec2<u32> {
    return slots[index];
}

fn padded(index: u32) -> u32 {
    return index + index / 8u;
}

fn plain_column(column: u32) -> u32 {
    return KEY_ROTATED_COLUMNS + column / 8u * OCTET_PITCH + column % 8u;
}

fn four_queries(at: u32) -> mat4x4<f32> {
    return mat4x4(queries[at], queries[at + 1u], queries[at + 2u], queries[at + 3u]);
}

// The first or the second quad of an octet of rows.
fn four_weights(octet: u32, quad: u32) -> mat4x4<f32> {
    let at = 9u * octet + 4u * quad;
    return mat4x4(exchange[at], exchange[at + 1u], exchange[at + 2u], exchange[at + 3u]);
}

fn fetch_keys(page: u32, strip: u32) -> key_Run {
    return key_fetch(page, min(strip, key_window_columns() / 32u - 1u), thread % 32u, 0u);
}

fn fetch_values(page: u32, lane: u32) -> value_Run {
    return value_fetch(page, min(lane / 8u, value_window_columns() / 32u - 1u),
        lane % 8u, thread / 32u);
}

fn fetch_next_keys(tile: Tile) {
    if key_is_coded(tile) {
        next_key_facts = key_fetch_facts(tile.page);
        next_keys = fetch_keys(tile.page, thread / 32u);
    }
}

fn fetch_next_values(tile: Tile) {
    if value_is_coded(tile) {
        next_value_facts = value_fetch_facts(tile.page);
        next_values = fetch_values(tile.page, thread % 32u);
    }
}

fn share(part: u32, lane: u32, sums: mat4x4<f32>) {
    for (var i = 0u; i < 4u; i++) { // unrolled
        exchange[128u * part + 32u * i + lane] = sums[i];
    }
}

// After a barrier: the total over the parts of vector `thread / 32` of lane `thread % 32`.
fn shared_total() -> vec4<f32> {
    return (exchange[thread] + exchange[128u + thread])
        + (exchange[256u + thread] + exchange[384u + thread]);
}

fn coded_scores(tile: Tile) -> mat4x4<f32> {
    var sums = mat4x4<f32>();
    var words = next_keys;
    for (var panel = 0u; panel < KEY_PANELS; panel++) {
        let strip = 4u * panel + thread / 32u;
        if KEY_PANELS > 1u && panel > 0u {
            words = fetch_keys(tile.page, strip);
        }
        if (KEY_WINDOW % 128u == 0u && KEY_WINDOWS_ALIKE) || strip < key_window_columns() / 32u {
            sums = add_scaled(sums, score_run(words, strip), key_scales(tile, strip, thread % 32u));
        }
    }
    return sums;
}

fn dense_scores(tile: Tile, lane: u32, part: u32) -> mat4x4<f32> {
    var sums = mat4x4<f32>();
    for (var octet = part; octet < KEY_STRIDE / 8u; octet += 4u) {
        for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
            let keys = dense_keys(tile, lane, 2u * octet + quad);
            sums = accumulate(sums, keys, four_queries(plain_column(8u * octet) + 4u * quad));
        }
    }
    return sums;
}

// This thread's share of the queries' products with the keys' mean.
fn mean_scores() -> vec4<f32> {
    var sum = vec4(0.0);
    for (var column = thread; column < KEY_STRIDE; column += THREADS) {
        sum += queries[plain_column(column)] * from_f16(key_facts[KEY_FACT_MEAN
            + column / 2u] >> (column % 2u * 16u));
    }
    return sum;
}

fn add_dense_values(earlier: mat4x4<f32>, tile: Tile, lane: u32) -> mat4x4<f32> {
    var sums = earlier;
    for (var octet = thread / 32u; 8u * octet < tile.end_row; octet += 4u) {
        var values: array<mat4x4<f32>, 2>;
        for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
            values[quad] = dense_values(tile, lane, 2u * octet + quad);
        }
        for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
            sums = accumulate(sums, values[quad], four_weights(octet, quad));
        }
    }
    return sums;
}

fn add_values(tile: Tile, decay: vec4<f32>) {
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let lane = 32u * panel + thread % 32u;
        var sums = rescaled(value_sums[panel], decay);
        if (VALUE_WINDOW % 128u == 0u && VALUE_WINDOWS_ALIKE) || lane < value_window_columns() / 4u {
            if value_is_coded(tile) {
                var words = next_values;
                if VALUE_PANELS > 1u && panel > 0u {
                    words = fetch_values(tile.page, lane);
                }
                sums = add_value_run(sums, tile, words, lane);
            } else {
                sums = add_dense_values(sums, tile, lane);
            }
            if value_has_mean(tile) {
                plain_totals[panel] = plain_totals[panel] * component(decay, thread / 32u)
                    + component(take_sum(2u), thread / 32u) * value_mean(lane);
            }
        }
        value_sums[panel] = sums;
    }
}

fn attend(tile: Tile, next: Tile) {
    key_share_facts(next_key_facts);
    workgroupBarrier();

    if key_has_mean(tile) {
        offer_sum(0u, mean_scores());
    }
    if key_is_coded(tile) {
        share(thread / 32u, thread % 32u, coded_scores(tile));
    } else {
        // Dense rows lie along memory, so here neighbouring threads are the parts of one lane.
        share(thread % 4u, thread / 4u, dense_scores(tile, thread / 4u, thread % 4u));
    }
    value_share_facts(next_value_facts);
    fetch_next_keys(next);
    workgroupBarrier();

    let row = thread % 32u * 4u + thread / 32u; // the one that `shared_total` gives this thread
    var scores = shared_total();
    if key_has_mean(tile) {
        scores += take_sum(0u);
    }
    scores = masked(scores, tile, row, positions);
    offer_max(1u, scores);
    workgroupBarrier();

    let raised = max(highest, take_max(1u));
    let decay = exp2(highest - raised);
    let weight = exp2(scores - raised);
    highest = raised;
    row_weight = row_weight * decay + weight;
    if value_is_coded(tile) {
        place_coded_weights(tile, row, weight);
    } else {
        exchange[padded(row)] = weight;
    }
    if value_has_mean(tile) {
        offer_sum(2u, weight);
    }
    workgroupBarrier();

    add_values(tile, decay);
    fetch_next_values(next);
}

// Adds up a panel's sums over the parts: the lane's four columns, for query `thread / 32`.
fn total_sums(panel: u32) -> vec4<f32> {
    workgroupBarrier();
    share(thread / 32u, thread % 32u, transpose(value_sums[panel]));
    workgroupBarrier();
    return shared_total();
}

fn store_partials(query: u32, split: u32) {
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let column = 128u * panel + thread % 32u * 4u;
        let at = (partial_of(query, split) * PARTIAL_COLUMNS + column) / 4u;
        let totals = total_sums(panel);
        if query < end_query() && column < VALUE_WINDOW {
            partials[at] = totals;
            if VALUE_FAMILY == SEALED {
                partials[at + VALUE_ROTATED_COLUMNS / 4u] = plain_totals[panel];
            }
        }
    }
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
    head = group.x;
    take_segment(group.z);
    let group_y = params.first_group + group.y;
    let split = group_y % params.splits;
    let first = first_query() + group_y / params.splits * 4u;
    if first >= end_query() {
        return;
    }
    var order = split;
    let step = tile_step(split);
    var tile = tile_at(order);
    fetch_next_keys(tile);
    fetch_next_values(tile);
    prepare_runs();
    for (var column = thread; column < QUERY_COLUMNS; column += THREADS) {
        var values: vec4<f32>;
        for (var i = 0u; i < 4u; i++) { // unrolled
            values[i] = rotated[(rotated_start(first + i) + column) / 4u][column % 4u];
        }
        if column < KEY_ROTATED_COLUMNS {
            place_rotated_queries(column, values * params.scale);
        } else {
            queries[plain_column(column - KEY_ROTATED_COLUMNS)] = values * params.scale;
        }
    }

    positions = positions_of(first);
    highest = vec4(NO_SCORE);
    if HAS_SINKS && tile.is_open {
        for (; order < tile_count() && tile.is_open; order += step) {
            let next = tile_at(order + step);
            attend(known_as(tile, true), next);
            tile = next;
        }
        if VALUE_FAMILY == SEALED {
            for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
                plain_totals[panel] = total_sums(panel);
                value_sums[panel] = mat4x4<f32>();
            }
        }
    }
    for (; order < tile_count(); order += step) {
        let next = tile_at(order + step);
        attend(known_as(tile, false), known_as(next, false));
        tile = next;
    }

    offer_sum(0u, row_weight);
    store_partials(first + thread / 32u, split);
    if thread < 4u && first + thread < end_query() {
        let softmax = vec2(component(highest, thread), component(take_sum(0u), thread));
        softmaxes[partial_of(first + thread, split)] = softmax;
    }
}
