// For a few tokens: the down matvecs of each token's experts, added to the stream. Along x are runs
// of the stream's columns, and along y the tokens.
//
// The hidden values have their weights already, so a token's experts act as one wide matrix, and
// are summed in a fixed order.

struct Params {
    routed_down_part: Stack,
    shared_down_part: Stack,
    tokens: u32,
    epsilon: f32, // negative, since hidden values have no norm
}

var<immediate> params: Params;
var<storage> routes: array<Route>; // [tokens][SLOTS]
var<storage, read_write> stream: array<f32>; // [tokens, width]

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    copy_grids();
    let token = group.y;
    let width = params.routed_down_part.rows;
    let column = 32u * group.x + own_row();
    let has_column = thread < 32u && column < width;
    let weight = norm_weight(column, width);
    var held = 0.0;
    if has_column {
        if ACCUMULATES {
            held = stream[token * width + column];
        }
        held += each_weighted_biases(token, column);
    }

    var sums = Sums();
    sums = each_add_experts(sums, group.xy);
    let value = held + own_totals(sums).x;
    if has_column {
        stream[token * width + column] = value;
    }
    if HANDS_OVER && params.tokens <= HANDED_TOKENS {
        if thread < 32u {
            offer_activation(thread, value, weight);
        }
        hand_over(handed_row(token, width / 32u), width / 32u, group.x, 1u);
    }
}
