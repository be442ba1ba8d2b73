// RoPE and a temperature, from one buffer to another. Along x are the columns, and along y the tokens.

struct Params {
    width: u32,
    turns: u32, // where the batch has [tokens][PAIRS][cos, sin]
    positions: u32, // where it has each token's position
}

var<immediate> params: Params;
var<storage> batch: array<u32>;
var<storage> input: array<f32>; // [tokens, heads, HEAD_SIZE]
var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= params.width {
        return;
    }
    let token = id.y;
    let at = token * params.width + id.x;
    let dimension = id.x % HEAD_SIZE;
    var value = input[at];
    // Whatever the pairing, a pair ends up in dimensions `pair` and `pair + PAIRS`.
    if dimension < 2u * PAIRS {
        let pair = dimension % max(PAIRS, 1u);
        let sources =
            at - dimension + select(vec2(pair, pair + PAIRS), vec2(2u * pair, 2u * pair + 1u), ADJACENT);
        let given = vec2(input[sources.x], input[sources.y]);
        let angle = params.turns + 2u * (token * PAIRS + pair);
        let turn = bitcast<vec2<f32>>(vec2(batch[angle], batch[angle + 1u]));
        value = dot(given, select(turn.yx, vec2(turn.x, -turn.y), dimension < PAIRS));
    }
    let periods = batch[params.positions + token] / PERIOD;
    output[at] = value * (1.0 + STRENGTH * log(f32(1u + periods)));
}
