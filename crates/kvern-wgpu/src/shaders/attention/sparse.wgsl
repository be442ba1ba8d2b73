// Attention over each token's chosen blocks, which reads nothing else of the cache. A workgroup takes
// four queries of one token and one KV head through its split of the list, 32 blocks at a time.
//
// Its threads form 32 lanes by 4 parts. For keys a lane is a block, and the parts divide its columns.
// For values a lane is four columns, and the parts divide the blocks.

struct Block {
    page: u32,
    row: u32,
    rows: u32, // those that the token sees: 0 past the end of its list
    place: u32, // where a sealed side has it
}

const IN_PAGE = 0u;
const IN_SINKS = 1u;
const IN_OPEN_PAGE = 2u;
// The workgroups that cover one token's queries.
const PASSES = (GROUP + 3u) / 4u;

var<storage> rotated: array<f32>; // [KV_HEADS][params.queries][QUERY_COLUMNS]
var<storage> lists: array<f32>; // [tokens, BUDGET]
var<storage> slots: array<vec2<u32>>;
var<storage> staged: array<vec2<u32>>;
var<storage, read_write> partials: array<vec4<f32>>; // [partial][PARTIAL_COLUMNS / 4]
var<storage, read_write> softmaxes: array<vec2<f32>>; // [partial]: highest score, total weight

var<workgroup> queries: array<mat4x4<f32>, QUERY_COLUMNS / 4u>; // [quad][column][query]
var<workgroup> blocks: array<Block, PAGE_BLOCKS>;
var<workgroup> weights: array<vec4<f32>, PAGE_TOKENS>; // [row][query]
var<workgroup> part_sums: array<array<vec4<f32>, 4>, THREADS>;

// The weighted sums of values: [128 columns][of the lane's four][query].
var<private> coded_sums: array<mat4x4<f32>, VALUE_PANELS>;
var<private> plain_sums: array<mat4x4<f32>, VALUE_PANELS>;

// Entry `index` of a token's list, which its own unfinished block follows.
fn find_block(token: u32, index: u32) -> Block {
    let end = segment.position + token - segment.first_token + 1u;
    let listed = min(end / BLOCK_TOKENS, BUDGET);
    var start = end / BLOCK_TOKENS * BLOCK_TOKENS;
    if index < listed {
        start = min(u32(max(finite(lists[token * BUDGET + index]), 0.0)) * BLOCK_TOKENS, start - BLOCK_TOKENS);
    } else if index > listed || start == end {
        return Block();
    }
    let place = select(select(IN_PAGE, IN_SINKS, start == 0u), IN_OPEN_PAGE, start / PAGE_TOKENS == page_index());
    return Block(batch[segment.table + start / PAGE_TOKENS], start % PAGE_TOKENS, min(end - start, BLOCK_TOKENS), place);
}

fn share(sums: mat4x4<f32>) {
    for (var i = 0u; i < 4u; i++) { // unrolled
        part_sums[thread][i] = sums[i];
    }
}

// After a barrier: the total over the parts of vector `thread / 32` of lane `thread % 32`.
fn shared_total() -> vec4<f32> {
    let i = thread / 32u;
    let lane = thread % 32u;
    return (part_sums[lane][i] + part_sums[lane + 32u][i]) + (part_sums[lane + 64u][i] + part_sums[lane + 96u][i]);
}

// This thread's part of a block's scores: [row][query].
fn block_scores(block: Block) -> mat4x4<f32> {
    let first = select(KEY_ROTATED_COLUMNS / 4u, 0u, key_is_coded(block));
    var sums = mat4x4<f32>();
    var of_mean = vec4(0.0);
    for (var quad = thread / 32u; quad < key_window_columns() / 4u && block.rows != 0u; quad += 4u) {
        sums += queries[first + quad] * key_read(block, quad);
        if key_has_mean(block) {
            of_mean += queries[KEY_ROTATED_COLUMNS / 4u + quad] * key_mean(block, quad);
        }
    }
    return sums + mat4x4(of_mean, of_mean, of_mean, of_mean);
}

fn rescaled(sums: mat4x4<f32>, factors: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(sums[0] * factors, sums[1] * factors, sums[2] * factors, sums[3] * factors);
}

fn add_values(decay: vec4<f32>) {
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let quad = 32u * panel + thread % 32u;
        var coded = rescaled(coded_sums[panel], decay);
        var plain = rescaled(plain_sums[panel], decay);
        for (var index = thread / 32u; index < PAGE_BLOCKS && quad < value_window_columns() / 4u; index += 4u) {
            let block = blocks[index];
            if block.rows == 0u {
                continue;
            }
            let own = mat4x4(weights[4u * index], weights[4u * index + 1u], weights[4u * index + 2u],
                weights[4u * index + 3u]);
            let sums = own * value_read(block, quad);
            if value_is_coded(block) {
                coded += sums;
            } else {
                plain += sums;
            }
            if value_has_mean(block) {
                let total = own * vec4(1.0);
                let mean = value_mean(block, quad);
                plain += mat4x4(total * mean.x, total * mean.y, total * mean.z, total * mean.w);
            }
        }
        coded_sums[panel] = coded;
        plain_sums[panel] = plain;
    }
}

// Adds up sums over the parts, and stores the lane's four columns for query `thread / 32`.
fn store_sums(sums: mat4x4<f32>, at: u32, is_wanted: bool) {
    workgroupBarrier();
    share(transpose(sums));
    workgroupBarrier();
    if is_wanted {
        partials[at / 4u] = shared_total();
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
    let chunk = group_y / params.splits;
    let token = segment.first_token + chunk / PASSES;
    if chunk / PASSES >= segment.len {
        return;
    }
    let first = token * GROUP + chunk % PASSES * 4u;
    let end = (token + 1u) * GROUP;
    key_fill_table();
    value_fill_table();
    for (var quad = thread; quad < QUERY_COLUMNS / 4u; quad += THREADS) {
        var by_query: mat4x4<f32>;
        for (var i = 0u; i < 4u; i++) { // unrolled for speed
            let at = rotated_start(min(first + i, end - 1u)) + 4u * quad;
            by_query[i] = vec4(rotated[at], rotated[at + 1u], rotated[at + 2u], rotated[at + 3u]) * params.scale;
        }
        queries[quad] = transpose(by_query);
    }

    let entries = min((segment.position + chunk / PASSES) / BLOCK_TOKENS + 1u, BUDGET + 1u);
    var highest = vec4(NO_SCORE);
    var row_weight = vec4(0.0); // the total of this thread's weights
    for (var start = split * PAGE_BLOCKS; start < entries; start += params.splits * PAGE_BLOCKS) {
        let block = find_block(token, start + thread % 32u);
        workgroupBarrier();
        if thread < PAGE_BLOCKS {
            blocks[thread] = block;
        }
        share(block_scores(block));
        workgroupBarrier();
        let scores = select(vec4(MASKED), shared_total(), thread / 32u < block.rows);
        offer_max(0u, scores);
        workgroupBarrier();
        let raised = max(highest, take_max(0u));
        let decay = exp2(highest - raised);
        let weight = exp2(scores - raised);
        highest = raised;
        row_weight = row_weight * decay + weight;
        weights[thread % 32u * 4u + thread / 32u] = weight;
        workgroupBarrier();
        add_values(decay);
    }

    offer_sum(1u, row_weight);
    let query = first + thread / 32u;
    for (var panel = 0u; panel < VALUE_PANELS; panel++) { // unrolled for speed
        let column = 128u * panel + thread % 32u * 4u;
        let at = partial_of(query, split) * PARTIAL_COLUMNS + column;
        let is_wanted = query < end && column < VALUE_WINDOW;
        if VALUE_FAMILY != DENSE {
            store_sums(coded_sums[panel], at, is_wanted);
        }
        if VALUE_FAMILY != BLOCKS {
            store_sums(plain_sums[panel], at + VALUE_ROTATED_COLUMNS, is_wanted);
        }
    }
    if thread < 4u && first + thread < end {
        softmaxes[partial_of(first + thread, split)] = vec2(component(highest, thread), component(take_sum(1u), thread));
    }
}
