// For many tokens: a product with each pair's own expert. Along x are tiles of the experts' rows,
// and along y the tiles of sorted pairs. The tile is that of a dense matmul, and this file tells it
// where its tokens come from and go to, as `product/main.wgsl` and `product/output.wgsl` do there.

struct Params {
    stack_part: Stack,
    runs: u32,
    // A pair reads the row of activations at `first_input + pair / pairs_per_input`.
    first_input: u32,
    pairs_per_input: u32,
    // Its product starts at `pair * output_pitch + output_offset`.
    output_pitch: u32,
    output_offset: u32,
}

var<immediate> params: Params;
var<storage> order: array<u32>;
var<storage> tiles: array<Tile>;
var<storage, read_write> output: array<f32>;

// By token of the tile. Those beyond its count repeat the last.
var<workgroup> input_rows: array<u32, TILE_TOKENS>;
var<workgroup> output_starts: array<u32, TILE_TOKENS>;
var<private> tile_count: u32;

fn input_row(token: u32) -> u32 {
    return input_rows[token];
}

fn is_idle(token: u32) -> bool {
    return token >= tile_count;
}

fn stack_held(token: u32, row: u32) -> f32 {
    return stack_bias(stack_expert, row);
}

fn combined(bias: f32, product: f32) -> f32 {
    return bias + product;
}

fn stack_store(token: u32, row: u32, value: f32) {
    if token < tile_count && row < params.stack_part.rows {
        output[output_starts[token] + row] = value;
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
    let tile = tiles[group.y];
    // An expert in another part of the stack is left to that part's dispatch.
    if tile.count == 0u || !stack_holds(tile.expert) {
        return;
    }
    stack_expert = tile.expert;
    tile_count = tile.count;
    for (var token = thread; token < TILE_TOKENS; token += THREADS) {
        let pair = order[tile.first + min(token, tile.count - 1u)];
        input_rows[token] = params.first_input + pair / params.pairs_per_input;
        output_starts[token] = pair * params.output_pitch + params.output_offset;
    }
    workgroupBarrier();
    copy_grids();
    stack_multiply(vec2(group.x, 0u));
}
