// Attention for a few tokens. A workgroup takes four queries of one KV head through every
// `params.splits`-th tile, so each code is unpacked once for all four.
//
// Its threads form 32 lanes by 4 parts, and the parts divide the axis that is summed over: the
// columns of the keys, and the rows of the values.

// Indexed through `padded`, since four parts read these eight entries apart at once.
var<workgroup> plain_queries: array<vec4<f32>, KEY_PLAIN_COLUMNS / 8u * 9u + 1u>;
var<workgroup> weights: array<vec4<f32>, PAGE_TOKENS / 8u * 9u>;
var<workgroup> part_sums: array<array<array<vec4<f32>, 32>, 4>, 4>; // [part][of the four][lane]

// The weighted sums of values: [128 columns][of the lane's four][query].
var<private> rotated_sums: array<mat4x4<f32>, VALUE_PANELS>;
var<private> plain_sums: array<mat4x4<f32>, VALUE_PANELS>;

fn open_words(is_staged: bool, index: u32) -> vec4<u32> {
    return slots[index];
}

fn padded(index: u32) -> u32 {
    return index + index / 8u;
}

fn four_rotated(at: u32) -> mat4x4<f32> {
    return mat4x4(rotating[at], rotating[at + 1u], rotating[at + 2u], rotating[at + 3u]);
}

fn four_plain(at: u32) -> mat4x4<f32> {
    return mat4x4(plain_queries[at], plain_queries[at + 1u], plain_queries[at + 2u], plain_queries[at + 3u]);
}

fn add_weighted(sums: mat4x4<f32>, values: Octet, octet: u32) -> mat4x4<f32> {
    let at = 9u * octet;
    let low = mat4x4(weights[at], weights[at + 1u], weights[at + 2u], weights[at + 3u]);
    let high = mat4x4(weights[at + 4u], weights[at + 5u], weights[at + 6u], weights[at + 7u]);
    return accumulate(accumulate(sums, values[0], low), values[1], high);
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
    return (part_sums[0][i][lane] + part_sums[1][i][lane]) + (part_sums[2][i][lane] + part_sums[3][i][lane]);
}

fn share_coded_scores(tile: Tile) {
    let lane = thread % 32u;
    var sums = mat4x4<f32>();
    for (var strip = thread / 32u; strip < key_window_columns() / 32u; strip += 4u) {
        let scales = key_scales(tile, strip, lane);
        var run = mat4x4<f32>();
        for (var octet = 0u; octet < 4u; octet++) { // unrolled for speed
            let levels = key_levels(tile, strip, lane, octet);
            run = accumulate(run, levels[0], four_rotated(32u * strip + 8u * octet));
            run = accumulate(run, levels[1], four_rotated(32u * strip + 8u * octet + 4u));
        }
        sums = add_scaled(sums, run, scales);
    }
    share(thread / 32u, lane, sums);
}

// Dense rows lie along memory, so here neighbouring threads are the parts of one lane.
fn share_dense_scores(tile: Tile) {
    var sums = mat4x4<f32>();
    for (var i = 0u; i < KEY_STRIPS; i++) { // unrolled for speed
        let octet = 4u * i + thread % 4u;
        if KEY_STRIDE % 32u == 0u || octet < KEY_STRIDE / 8u {
            let keys = dense_keys(tile, thread / 4u, octet);
            sums = accumulate(sums, keys[0], four_plain(9u * octet));
            sums = accumulate(sums, keys[1], four_plain(9u * octet + 4u));
        }
    }
    share(thread % 4u, thread / 4u, sums);
}

// This thread's share of the queries' products with the keys' mean.
fn mean_scores(tile: Tile) -> vec4<f32> {
    var sum = vec4(0.0);
    for (var column = thread; column < KEY_STRIDE; column += THREADS) {
        sum += plain_queries[padded(column)] * key_mean(tile, column / 4u)[column % 4u];
    }
    return sum;
}

// `tile_weight` is the total of the tile's weights, which the values' mean gets.
fn add_values(tile: Tile, decay: vec4<f32>, tile_weight: vec4<f32>) {
    let first = thread / 32u * 4u;
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let lane = 32u * panel + thread % 32u;
        var rotated = rescaled(rotated_sums[panel], decay);
        var plain = rescaled(plain_sums[panel], decay);
        if lane < value_window_columns() / 4u && 8u * first < tile.end_row {
            if value_is_coded(tile) {
                for (var i = 0u; i < 4u; i++) { // unrolled for speed
                    rotated = add_weighted(rotated, coded_values(tile, lane, first + i), first + i);
                }
            } else {
                for (var i = 0u; i < 4u; i++) { // unrolled for speed
                    plain = add_weighted(plain, dense_values(tile, lane, first + i), first + i);
                }
            }
            if value_has_mean(tile) {
                plain = add_scaled(plain, repeated(tile_weight / 4.0), value_mean(tile, lane));
            }
        }
        rotated_sums[panel] = rotated;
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
    head = group.y;
    take_segment(group.z);
    let split = group.x % params.splits;
    let first = first_query() + group.x / params.splits * 4u;
    if first >= end_query() {
        return;
    }
    key_fill_table();
    value_fill_table();
    for (var column = thread; column < KEY_PLAIN_COLUMNS; column += THREADS) {
        plain_queries[padded(column)] = query_column(first, end_query(), column);
    }
    rotate_queries(first, end_query());

    let positions = positions_of(first);
    let row = thread % 32u * 4u + thread / 32u; // the one that `shared_total` gives this thread
    var highest = vec4(NO_SCORE);
    var row_weight = vec4(0.0);
    for (var index = split; index < tile_count(); index += params.splits) {
        let tile = tile_at(index);
        var value_scale = 1.0;
        if value_is_coded(tile) && VALUE_HAS_ONE_SCALE {
            value_scale = value_scales(tile, 0u, row / 4u)[row % 4u];
        }
        if key_has_mean(tile) {
            offer_sum(0u, mean_scores(tile));
        }
        if key_is_coded(tile) {
            share_coded_scores(tile);
        } else {
            share_dense_scores(tile);
        }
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
        weights[padded(row)] = weight * value_scale;
        if VALUE_FAMILY == SEALED {
            offer_sum(2u, weight);
        }
        workgroupBarrier();

        var tile_weight = vec4(0.0);
        if value_has_mean(tile) {
            tile_weight = take_sum(2u);
        }
        add_values(tile, decay, tile_weight);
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
        softmaxes[partial_of(first + thread, split)] = vec2(highest[thread], take_sum(0u)[thread]);
    }
}
