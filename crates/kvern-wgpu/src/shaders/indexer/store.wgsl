// The last token of each block stores its key. Along x are the tokens.

var<storage> keys: array<f32>; // [tokens, SIZE]
var<storage> turns: array<vec2<f32>>; // [PAIRS]: cos, sin
var<storage, read_write> stored: array<u32>; // [pages, PAGE_BLOCKS, SIZE / 2]: pairs of f16

fn turned(token: u32, dimension: u32) -> u32 {
    let start = token * SIZE;
    if dimension >= 2u * PAIRS {
        return to_f16(keys[start + dimension]);
    }
    let pair = dimension % PAIRS;
    let turn = turns[pair];
    let given = vec2(keys[start + pair], keys[start + pair + PAIRS]);
    return to_f16(dot(given, select(turn.yx, vec2(turn.x, -turn.y), dimension < PAIRS)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let token = group.x;
    if (batch[params.positions + token] + 1u) % BLOCK_TOKENS != 0u {
        return;
    }
    let start = key_of(token, blocks_at(token) - 1u) * (SIZE / 2u);
    for (var word = index; word < SIZE / 2u; word += THREADS) {
        stored[start + word] = turned(token, 2u * word) | (turned(token, 2u * word + 1u) << 16u);
    }
}
