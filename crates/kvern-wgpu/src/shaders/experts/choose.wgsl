// From one token's logits to its routes, as `Router::choose` defines them.
//
// Each expert's merit becomes an integer key, and its rank is the number of experts that beat it.
// Whatever bits the logits have, the ranks are all different, so every route gets a real expert.

var<storage> logits: array<f32>; // [tokens][LOGITS]: the experts', and then any shared expert's
var<storage> logit_biases: array<f32>; // [EXPERTS]
var<storage> choice_biases: array<f32>; // [EXPERTS]
var<storage> expert_scales: array<f32>; // [EXPERTS]
var<storage, read_write> routes: array<Route>; // [tokens][SLOTS]

const QUADS = (EXPERTS + 3u) / 4u;
const SIGN = 0x80000000u;

var<workgroup> keys: array<vec4<u32>, QUADS>; // 0 beyond the experts, which is below any merit
var<workgroup> scores: array<vec4<f32>, QUADS>;
var<workgroup> chosen: array<Route, USED>; // with scores for weights

// NaN becomes the lowest finite number, an infinity the nearest, and -0 becomes 0.
fn finite_bits(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    let magnitude = bits & ~SIGN;
    let is_negative = (bits >= SIGN && magnitude > 0u) || magnitude > 0x7f800000u;
    return select(0u, SIGN, is_negative) | min(magnitude, 0x7f7fffffu);
}

fn score_of(token: u32, expert: u32) -> f32 {
    var logit = logits[token * LOGITS + expert];
    if HAS_LOGIT_BIAS {
        logit += logit_biases[expert];
    }
    logit = bitcast<f32>(finite_bits(logit));
    return select(logit, sigmoid(logit), IS_SIGMOID);
}

// Keys are in the order of the merits.
fn key_of(score: f32, expert: u32) -> u32 {
    var merit = score;
    if HAS_CHOICE_BIAS {
        merit += choice_biases[expert];
    }
    let bits = finite_bits(merit);
    return select(bits | SIGN, ~bits, bits >= SIGN);
}

// Of equals, the earlier expert wins.
fn rank_of(expert: u32) -> u32 {
    let neighbours = keys[expert / 4u];
    let key = keys[expert / 4u][expert % 4u];
    let is_earlier = vec4(0u, 1u, 2u, 3u) < vec4(expert % 4u);
    var ahead = vec4<u32>((neighbours == vec4(key)) & is_earlier);
    for (var quad = 0u; quad < QUADS; quad++) {
        let least = select(key + 1u, key, quad < expert / 4u);
        ahead += vec4<u32>(keys[quad] >= vec4(least));
    }
    return ahead.x + ahead.y + ahead.z + ahead.w;
}

// Before the weights are made to add up.
fn weight_of(slot: u32) -> f32 {
    if IS_SIGMOID {
        return chosen[slot].weight;
    }
    // Halved, so that the difference of any two scores is finite.
    return exp(2.0 * max(0.5 * chosen[slot].weight - 0.5 * chosen[0].weight, -100.0));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let token = group.x;
    let last_logit = logits[token * LOGITS + LOGITS - 1u];
    if thread < QUADS {
        var own_keys: vec4<u32>;
        var own_scores: vec4<f32>;
        for (var i = 0u; i < 4u; i++) { // unrolled
            let expert = min(4u * thread + i, EXPERTS - 1u);
            own_scores[i] = score_of(token, expert);
            own_keys[i] = select(0u, key_of(own_scores[i], expert), 4u * thread + i < EXPERTS);
        }
        keys[thread] = own_keys;
        scores[thread] = own_scores;
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let rank = rank_of(expert);
        if rank < USED {
            chosen[rank] = Route(expert, scores[expert / 4u][expert % 4u]);
        }
    }
    workgroupBarrier();
    if thread < USED {
        var sum = 0.0;
        for (var slot = 0u; slot < USED; slot++) {
            sum += weight_of(slot);
        }
        var weight = weight_of(thread) / max(sum, LEAST_SUM) * WEIGHT_SUM;
        if HAS_EXPERT_SCALES {
            weight *= expert_scales[chosen[thread].expert];
        }
        routes[token * SLOTS + thread] = Route(chosen[thread].expert, weight);
    } else if thread < SLOTS {
        routes[token * SLOTS + thread] =
            Route(0u, select(1.0, sigmoid(last_logit), LOGITS > EXPERTS));
    }
}
