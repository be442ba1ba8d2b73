// Attention for many tokens. A workgroup takes 32 queries of one KV head through its split of
// the tiles. Its threads form 32 lanes by 4 teams, and a team has 8 of the queries,
// as two quads, so each unpacked code feeds 8 products straight from registers.

var<storage> rotated: array<vec4<f32>>; // [KV_HEADS][params.queries][QUERY_COLUMNS / 4]
var<storage> staged: array<vec2<u32>>;

alias Sums = array<mat4x4<f32>, 2>; // [quad][of the lane's four][query]
alias Eight = mat2x4<f32>; // [quad][query]

var<workgroup> weights: array<array<array<vec4<f32>, 32>, 4>, 8>; // [quad][row % 4][row / 4]
var<workgroup> lane_values: array<array<vec4<f32>, 33>, 8>; // [quad][lane, and then the result]

var<private> lane: u32;
var<private> team: u32;
var<private> team_query: u32; // the first of its eight
var<private> rotated_sums: array<Sums, VALUE_PANELS>; // [128 columns]
var<private> plain_sums: array<Sums, VALUE_PANELS>;

fn open_words(is_staged: bool, index: u32) -> vec2<u32> {
    if is_staged {
        return staged[index];
    }
    return slots[index];
}

// The maximum or the sum over the team's lanes.
fn over_lanes(values: Eight, is_max: bool) -> Eight {
    lane_values[2u * team][lane] = values[0];
    lane_values[2u * team + 1u][lane] = values[1];
    workgroupBarrier();
    if thread < 8u {
        var result = lane_values[thread][0];
        for (var i = 1u; i < 32u; i++) {
            let value = lane_values[thread][i];
            result = select(result + value, max(result, value), is_max);
        }
        lane_values[thread][32] = result;
    }
    workgroupBarrier();
    return Eight(lane_values[2u * team][32], lane_values[2u * team + 1u][32]);
}

// [column][query]
fn four_columns(quad: u32, column: u32) -> mat4x4<f32> {
    const STEP = QUERY_COLUMNS / 4u;
    let at = rotated_start(team_query) / 4u + 4u * quad * STEP + column / 4u;
    return transpose(mat4x4(rotated[at], rotated[at + STEP], rotated[at
        + 2u * STEP], rotated[at + 3u * STEP]));
}

fn add_scores(sums: Sums, keys: mat4x4<f32>, column: u32) -> Sums {
    return Sums(accumulate(sums[0], keys, four_columns(0u, column)),
        accumulate(sums[1], keys, four_columns(1u, column)));
}

fn four_weights(quad: u32, index: u32) -> mat4x4<f32> {
    let at = 2u * team + quad;
    return mat4x4(weights[at][0][index], weights[at][1][index],
        weights[at][2][index], weights[at][3][index]);
}

fn add_weighted(sums: Sums, values: mat4x4<f32>, index: u32) -> Sums {
    return Sums(accumulate(sums[0], values, four_weights(0u, index)),
        accumulate(sums[1], values, four_weights(1u, index)));
}

fn score(tile: Tile) -> Sums {
    var sums = Sums();
    if key_has_mean(tile) {
        var shares = Eight();
        for (var quad = lane; quad < KEY_STRIDE / 4u; quad += 32u) {
            let mean = key_mean(quad);
            let column = KEY_ROTATED_COLUMNS + 4u * quad;
            shares += Eight(four_columns(0u, column) * mean, four_columns(1u, column) * mean);
        }
        let offsets = over_lanes(shares, false);
        sums = Sums(repeated(offsets[0]), repeated(offsets[1]));
    }
    if key_is_coded(tile) {
        for (var strip = 0u; strip < key_window_columns() / 32u; strip++) {
            let scales = key_scales(tile, strip, lane);
            let words = key_fetch(tile.page, strip, lane, 0u);
            var run = Sums();
            for (var octet = 0u; octet < run_octets(); octet++) {
                let codes = key_octet(words, octet);
                for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
                    run = add_scores(run, key_levels(codes, quad),
                        32u * strip + 8u * octet + 4u * quad);
                }
            }
            sums = Sums(add_scaled(sums[0], run[0], scales), add_scaled(sums[1], run[1], scales));
        }
    } else {
        for (var octet = 0u; octet < KEY_STRIDE / 8u; octet++) {
            for (var i = 0u; i < 2u; i++) { // unrolled for speed
                let quad = 2u * octet + i;
                sums =
                    add_scores(sums, dense_keys(tile, lane, quad), KEY_ROTATED_COLUMNS + 4u * quad);
            }
        }
    }
    return sums;
}

fn add_values(tile: Tile, rows: u32, decay: Eight, tile_weight: Eight) {
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let columns = 32u * panel + lane;
        var coded: Sums;
        var plain: Sums;
        for (var quad = 0u; quad < 2u; quad++) { // unrolled
            coded[quad] = rescaled(rotated_sums[panel][quad], decay[quad]);
            plain[quad] = rescaled(plain_sums[panel][quad], decay[quad]);
        }
        if columns < value_window_columns() / 4u {
            if value_is_coded(tile) {
                for (var run = 0u; 32u * run < rows; run++) {
                    let words = value_fetch(tile.page, columns / 8u, columns % 8u, run);
                    for (var i = 0u; i < run_octets(); i++) {
                        let codes = value_octet(words, i);
                        let octet = 4u * run + i;
                        for (var quad = 0u; quad < 2u; quad++) { // unrolled for speed
                            let values = coded_values(tile, columns, codes, octet, quad);
                            coded = add_weighted(coded, values, 2u * octet + quad);
                        }
                    }
                }
            } else {
                for (var quad = 0u; 4u * quad < rows; quad++) {
                    plain = add_weighted(plain, dense_values(tile, columns, quad), quad);
                }
            }
            if value_has_mean(tile) {
                let mean = value_mean(columns);
                plain = Sums(add_scaled(plain[0], repeated(tile_weight[0]), mean),
                    add_scaled(plain[1], repeated(tile_weight[1]), mean));
            }
        }
        rotated_sums[panel] = coded;
        plain_sums[panel] = plain;
    }
}

fn store_results(query: u32, split: u32, quad: u32, i: u32, softmax: vec2<f32>) {
    if query >= end_query() {
        return;
    }
    let partial = partial_of(query, split);
    if lane == 0u {
        softmaxes[partial] = softmax;
    }
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let column = 128u * panel + 4u * lane;
        let at = (partial * PARTIAL_COLUMNS + column) / 4u;
        if column < VALUE_ROTATED_COLUMNS {
            partials[at] = transpose(rotated_sums[panel][quad])[i];
        }
        if column < VALUE_PLAIN_COLUMNS {
            partials[at + VALUE_ROTATED_COLUMNS / 4u] = transpose(plain_sums[panel][quad])[i];
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    lane = thread % 32u;
    team = thread / 32u;
    head = group.x;
    take_segment(group.z);
    let group_y = params.first_group + group.y;
    let split = group_y % params.splits;
    let first = first_query() + group_y / params.splits * 32u;
    if first >= end_query() {
        return;
    }
    key_fill_table();
    value_fill_table();

    team_query = first + 8u * team;
    let positions = array(positions_of(team_query), positions_of(team_query + 4u));
    let last_position = positions_of(first + 28u).w;
    var highest = Eight(vec4(NO_SCORE), vec4(NO_SCORE));
    var total = Eight();
    for (var tile_index = split; tile_index < tile_count(); tile_index += tile_step(split)) {
        let tile = tile_at(tile_index);
        workgroupBarrier();
        if key_is_coded(tile) {
            key_share_facts(key_fetch_facts(tile.page));
        }
        if value_is_coded(tile) {
            value_share_facts(value_fetch_facts(tile.page));
        }
        workgroupBarrier();

        var scores = score(tile);
        var raised = highest;
        for (var i = 0u; i < 8u; i++) { // unrolled
            let scaled = scores[i / 4u][i % 4u] * params.scale;
            scores[i / 4u][i % 4u] = masked(scaled, tile, 4u * lane + i % 4u, positions[i / 4u]);
            raised[i / 4u] = max(raised[i / 4u], scores[i / 4u][i % 4u]);
        }
        raised = over_lanes(raised, true);
        let decay = Eight(exp2(highest[0] - raised[0]), exp2(highest[1] - raised[1]));
        highest = raised;

        var scales = vec4(1.0);
        if value_is_coded(tile) && VALUE_HAS_ONE_SCALE {
            scales = value_scales(tile, 0u, lane);
        }
        var tile_weight = Eight();
        for (var i = 0u; i < 8u; i++) { // unrolled
            let weight = exp2(scores[i / 4u][i % 4u] - raised[i / 4u]);
            tile_weight[i / 4u] += weight;
            weights[2u * team + i / 4u][i % 4u][lane] = weight * scales[i % 4u];
        }
        tile_weight = over_lanes(tile_weight, false);
        total = Eight(total[0] * decay[0], total[1] * decay[1]) + tile_weight;
        add_values(tile, min(tile.end_row, last_position + 1u - tile.position), decay, tile_weight);
    }

    for (var i = 0u; i < 8u; i++) { // unrolled for speed
        let softmax = vec2(highest[i / 4u][i % 4u], total[i / 4u][i % 4u]);
        store_results(team_query + i, split, i / 4u, i % 4u, softmax);
    }
}
