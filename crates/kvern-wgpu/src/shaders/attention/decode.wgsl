// Attention for a few tokens. A workgroup takes four queries of one KV head through every
// `params.splits`-th tile, so each code is unpacked once for all four.
//
// Its threads form 32 lanes by 4 parts, and the parts divide the axis that is summed over: the
// columns of the keys, and the rows of the values.

var<storage> rotated: array<vec4<f32>>; // [KV_HEADS][params.queries][QUERY_COLUMNS / 4]

// The plain columns and the weights are `padded`, since threads use them eight entries apart.
var<workgroup> queries: array<vec4<f32>, KEY_ROTATED_COLUMNS + KEY_PLAIN_COLUMNS / 8u * 9u>;
var<workgroup> weights: array<vec4<f32>, PAGE_TOKENS / 8u * 9u>;
var<workgroup> part_sums: array<array<array<vec4<f32>, 32>, 4>, 4>; // [part][of the four][lane]

// The weighted sums of values: [128 columns][of the lane's four][query].
var<private> rotated_sums: array<mat4x4<f32>, VALUE_PANELS>;
var<private> plain_sums: array<mat4x4<f32>, VALUE_PANELS>;

// Fetched a tile ahead, so that arithmetic covers the wait.
var<private> next_key_facts: key_Facts;
var<private> next_value_facts: value_Facts;

fn open_words(is_staged: bool, index: u32) -> vec2<u32> {
    return slots[index];
}

fn padded(index: u32) -> u32 {
    return index + index / 8u;
}

fn four_queries(at: u32) -> mat4x4<f32> {
    return mat4x4(queries[at], queries[at + 1u], queries[at + 2u], queries[at + 3u]);
}

// The first or the second quad of an octet of rows.
fn four_weights(octet: u32, quad: u32) -> mat4x4<f32> {
    let at = 9u * octet + 4u * quad;
    return mat4x4(weights[at], weights[at + 1u], weights[at + 2u], weights[at + 3u]);
}

// A thread fetches its first run of a side before a barrier, so that the two waits overlap.
fn fetch_keys(page: u32, strip: u32) -> key_Run {
    return key_fetch(page, min(strip, key_window_columns() / 32u - 1u), thread % 32u, 0u);
}

fn fetch_values(page: u32, lane: u32) -> value_Run {
    return value_fetch(page, min(lane / 8u, value_window_columns() / 32u - 1u),
        lane % 8u, thread / 32u);
}

fn fetch_key_facts(tile: Tile) {
    if key_is_coded(tile) {
        next_key_facts = key_fetch_facts(tile.page);
    }
}

fn fetch_value_facts(tile: Tile) {
    if value_is_coded(tile) {
        next_value_facts = value_fetch_facts(tile.page);
    }
}

fn share(part: u32, lane: u32, sums: mat4x4<f32>) {
    for (var i = 0u; i < 4u; i++) { // unrolled
        part_sums[part][i][lane] = sums[i];
    }
}

// After a barrier: the total over the parts of vector `thread / 32` of lane `thread % 32`.
fn shared_total() -> vec4<f32> {
    let i = thread / 32u;
    let lane = thread % 32u;
    return (part_sums[0][i][lane] + part_sums[1][i][lane])
        + (part_sums[2][i][lane] + part_sums[3][i][lane]);
}

fn coded_scores(tile: Tile, first_words: key_Run) -> mat4x4<f32> {
    var sums = mat4x4<f32>();
    var words = first_words;
    for (var panel = 0u; panel < KEY_PANELS; panel++) {
        let strip = 4u * panel + thread / 32u;
        if KEY_PANELS > 1u && panel > 0u {
            words = fetch_keys(tile.page, strip);
        }
        if strip < key_window_columns() / 32u {
            var run = mat4x4<f32>();
            for (var octet = 0u; octet < run_octets(); octet++) {
                let codes = key_octet(words, octet);
                for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
                    run = accumulate(run, key_levels(codes, quad),
                        four_queries(32u * strip + 8u * octet + 4u * quad));
                }
            }
            sums = add_scaled(sums, run, key_scales(tile, strip, thread % 32u));
        }
    }
    return sums;
}

fn dense_scores(tile: Tile, lane: u32, part: u32) -> mat4x4<f32> {
    var sums = mat4x4<f32>();
    for (var octet = part; octet < KEY_STRIDE / 8u; octet += 4u) {
        for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
            let keys = dense_keys(tile, lane, 2u * octet + quad);
            sums =
                accumulate(sums, keys, four_queries(KEY_ROTATED_COLUMNS + 9u * octet + 4u * quad));
        }
    }
    return sums;
}

// This thread's share of the queries' products with the keys' mean.
fn mean_scores() -> vec4<f32> {
    var sum = vec4(0.0);
    for (var column = thread; column < KEY_STRIDE; column += THREADS) {
        sum += queries[KEY_ROTATED_COLUMNS + padded(column)] * from_f16(key_facts[KEY_FACT_MEAN
            + column / 2u] >> (column % 2u * 16u));
    }
    return sum;
}

// `tile_weight` is the total of the tile's weights, which the values' mean gets.
fn add_values(tile: Tile, first_words: value_Run, decay: vec4<f32>, tile_weight: vec4<f32>) {
    let part = thread / 32u;
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let lane = 32u * panel + thread % 32u;
        var coded = rescaled(rotated_sums[panel], decay);
        var plain = rescaled(plain_sums[panel], decay);
        if lane < value_window_columns() / 4u {
            if value_is_coded(tile) {
                var words = first_words;
                if VALUE_PANELS > 1u && panel > 0u {
                    words = fetch_values(tile.page, lane);
                }
                for (var i = 0u; i < run_octets() && 32u * part + 8u * i < tile.end_row; i++) {
                    let codes = value_octet(words, i);
                    for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
                        let values = coded_values(tile, lane, codes, 4u * part + i, quad);
                        coded = accumulate(coded, values, four_weights(4u * part + i, quad));
                    }
                }
                if VALUE_FAMILY == SEALED {
                    plain = add_scaled(plain, repeated(tile_weight / 4.0), value_mean(lane));
                }
            } else {
                for (var octet = part; 8u * octet < tile.end_row; octet += 4u) {
                    var values: array<mat4x4<f32>, 2>;
                    for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
                        values[quad] = dense_values(tile, lane, 2u * octet + quad);
                    }
                    for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
                        plain = accumulate(plain, values[quad], four_weights(octet, quad));
                    }
                }
            }
        }
        rotated_sums[panel] = coded;
        plain_sums[panel] = plain;
    }
}

// Stores up to 128 columns of the four queries' partial results, from column `start` to `end`.
fn store_partials(sums: mat4x4<f32>, query: u32, split: u32, start: u32, end: u32) {
    workgroupBarrier();
    share(thread / 32u, thread % 32u, transpose(sums));
    workgroupBarrier();
    let column = start + thread % 32u * 4u;
    if query < end_query() && column < end {
        partials[(partial_of(query, split) * PARTIAL_COLUMNS + column) / 4u] = shared_total();
    }
}

@compute @workgroup_size(THREADS)
fn main(place: Place, @builtin(workgroup_id) group: vec3<u32>) {
    take_place(place);
    head = group.x;
    take_segment(group.z);
    let split = group.y % params.splits;
    let first = first_query() + group.y / params.splits * 4u;
    if first >= end_query() {
        return;
    }
    var next = tile_at(split);
    fetch_key_facts(next);
    fetch_value_facts(next);
    key_fill_table();
    value_fill_table();
    for (var column = thread; column < QUERY_COLUMNS; column += THREADS) {
        var values: vec4<f32>;
        for (var i = 0u; i < 4u; i++) { // unrolled
            values[i] = rotated[(rotated_start(first + i) + column) / 4u][column % 4u];
        }
        let plain = max(column, KEY_ROTATED_COLUMNS) - KEY_ROTATED_COLUMNS;
        queries[column + plain / 8u] = values * params.scale;
    }

    let positions = positions_of(first);
    let row = thread % 32u * 4u + thread / 32u; // the one that `shared_total` gives this thread
    var highest = vec4(NO_SCORE);
    var row_weight = vec4(0.0);
    for (var index = split; index < tile_count(); index += params.splits) {
        let tile = next;
        next = tile_at(index + params.splits);
        let has_next = index + params.splits < tile_count();
        var key_words = key_Run();
        if key_is_coded(tile) {
            key_words = fetch_keys(tile.page, thread / 32u);
        }
        key_share_facts(next_key_facts);
        workgroupBarrier();

        if key_has_mean(tile) {
            offer_sum(0u, mean_scores());
        }
        if key_is_coded(tile) {
            share(thread / 32u, thread % 32u, coded_scores(tile, key_words));
        } else {
            // Dense rows lie along memory, so here neighbouring threads are the parts of one lane.
            share(thread % 4u, thread / 4u, dense_scores(tile, thread / 4u, thread % 4u));
        }
        if has_next {
            fetch_key_facts(next);
        }
        var value_words = value_Run();
        if value_is_coded(tile) {
            value_words = fetch_values(tile.page, thread % 32u);
        }
        value_share_facts(next_value_facts);
        workgroupBarrier();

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
        var scale = 1.0;
        if value_is_coded(tile) && VALUE_HAS_ONE_SCALE {
            scale = component(value_scales(tile, 0u, row / 4u), row % 4u);
        }
        weights[padded(row)] = weight * scale;
        if VALUE_FAMILY == SEALED {
            offer_sum(2u, weight);
        }
        workgroupBarrier();

        var tile_weight = vec4(0.0);
        if value_has_mean(tile) {
            tile_weight = take_sum(2u);
        }
        add_values(tile, value_words, decay, tile_weight);
        if has_next {
            fetch_value_facts(next);
        }
    }

    offer_sum(0u, row_weight);
    let query = first + thread / 32u;
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        if VALUE_FAMILY != DENSE {
            store_partials(rotated_sums[panel], query, split, 128u * panel, VALUE_ROTATED_COLUMNS);
        }
        if VALUE_FAMILY != BLOCKS {
            let start = VALUE_ROTATED_COLUMNS + 128u * panel;
            store_partials(plain_sums[panel], query, split, start, PARTIAL_COLUMNS);
        }
    }
    if thread < 4u && first + thread < end_query() {
        let softmax = vec2(component(highest, thread), component(take_sum(0u), thread));
        softmaxes[partial_of(first + thread, split)] = softmax;
    }
}
