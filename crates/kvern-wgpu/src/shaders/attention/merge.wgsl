// Joins the splits of one query under one softmax, and turns the sum of the codes back, once.
// Threads form 32 lanes of four columns by 4 parts, which divide the splits.

var<storage> partials: array<vec4<f32>>; // [partial][PARTIAL_COLUMNS / 4]
var<storage> softmaxes: array<vec2<f32>>; // [partial]: highest score, total weight
var<storage> learned_logits: array<f32>; // [KV_HEADS, GROUP]
var<storage, read_write> output: array<f32>; // [tokens, KV_HEADS, GROUP, HEAD_SIZE]

const WIDTH = KV_HEADS * GROUP * HEAD_SIZE;

var<workgroup> factors: array<f32, THREADS>; // zero beyond the splits
var<workgroup> part_sums: array<array<vec4<f32>, PARTIAL_COLUMNS / 4u>, 4>;

fn merged(column: u32) -> f32 {
    let quad = column / 4u;
    let i = column % 4u;
    return (part_sums[0][quad][i] + part_sums[1][quad][i])
        + (part_sums[2][quad][i] + part_sums[3][quad][i]);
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
    head = group.y;
    take_segment(group.z);
    let query = first_query() + group.x;
    if query >= end_query() {
        return;
    }
    let first = partial_of(query, 0u);
    let softmax = softmaxes[first + min(thread, params.splits - 1u)];
    // The head's learned logit joins the softmax here and in no split, so that it counts once.
    var learned = MASKED;
    if HAS_LEARNED_LOGITS {
        learned = LOG2_E * clamp(learned_logits[head * GROUP + query % GROUP], NO_SCORE, -NO_SCORE);
    }
    offer_max(0u, vec4(max(softmax.x, learned)));
    workgroupBarrier();
    let highest = take_max(0u).x;
    let factor = select(0.0, exp2(softmax.x - highest), thread < params.splits);
    factors[thread] = factor;
    let learned_weight = select(0.0, exp2(learned - highest), HAS_LEARNED_LOGITS && thread == 0u);
    offer_sum(1u, vec4(factor * softmax.y + learned_weight));
    workgroupBarrier();

    let part = thread / 32u;
    for (var quad = thread % 32u; quad < PARTIAL_COLUMNS / 4u; quad += 32u) {
        var sum = vec4(0.0);
        for (var start = part; start < params.splits; start += 32u) {
            for (var i = 0u; i < 8u; i++) { // unrolled for speed
                let split = start + 4u * i;
                let partial = first + min(split, params.splits - 1u);
                sum += factors[split] * partials[partial * (PARTIAL_COLUMNS / 4u) + quad];
            }
        }
        part_sums[part][quad] = sum;
    }
    workgroupBarrier();

    for (var column = thread; column < VALUE_ROTATED_COLUMNS; column += THREADS) {
        rotating[column] = merged(column);
    }
    value_rotate(VALUE_ROTATED_COLUMNS, true);
    for (var column = thread; column < HEAD_SIZE; column += THREADS) {
        var sum = 0.0;
        if VALUE_FAMILY != DENSE {
            sum = rotating[value_lead() + column];
        }
        if VALUE_FAMILY != BLOCKS {
            sum += merged(VALUE_ROTATED_COLUMNS + column);
        }
        let value = sum / take_sum(1u).x;
        output[start_of(query) + column] = value;
        if HANDS_OVER {
            offer_activation(column, value, norm_weight(start_of(query) % WIDTH + column, WIDTH));
        }
    }
    if HANDS_OVER && query / GROUP < HANDED_TOKENS {
        let row = handed_row(query / GROUP, WIDTH / 32u);
        hand_over(row, WIDTH / 32u, start_of(query) % WIDTH / 32u, HEAD_SIZE / 32u);
    }
}
