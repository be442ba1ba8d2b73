// The gated delta rule for long spans, in chunks (`chunks.cuh`). After Yang, Kautz and Hatamizadeh,
// "Gated Delta Networks".
//
// Each token adds its key times a *change* to the state. That depends on its *surprise*, which is its
// value less what its key reads from the state at the chunk's start, and on the changes before it in
// the chunk. So the changes are a triangular matrix times the surprises, and a preparer finds that
// matrix. Decays are only ever multiplied together, so those of 0 and 1 need no care.
#include <recurrent/chunks.cuh>
#include <recurrent/delta.cuh>
#include <recurrent/delta_rule.cuh>

struct TokenScales {
    float decay, beta;
    float query, key;  // what normalises them; the first with the output's scale
};

struct Slot {
    Rows queries, keys;  // as they are given
    // At first each token's key's, and query's, products with the keys. Then what each surprise gives
    // to a token's change, and what each change gives to its output.
    Square to_change, to_output;
    TokenScales scales[CHUNK];
    // The factors on what a token's key and query read from the state at the chunk's start.
    float key_reach[CHUNK], query_reach[CHUNK];
    // What is left at the chunk's end of each change, and of that state.
    float change_left[CHUNK], state_left;
    float padding[3];
};

DEVICE void save_products(Square& to, const float (&sums)[CHUNK / TILE][4]) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        const float* pair = sums[i / 2] + i % 2 * 2;
        store(&to[quad() + i % 2 * 8][TokenSums::token(i / 2)], float2{pair[0], pair[1]});
    }
}

// Fills both squares with products. Gives the squared length of query `lane % CHUNK`.
DEVICE float multiply_rows(Slot& slot) {
    float by_key[CHUNK / TILE][4] = {}, by_query[CHUNK / TILE][4] = {}, squares[2] = {};
    const auto square = [](u32 word) { return __uint_as_float(word) * __uint_as_float(word); };
    UNROLL_4 for (u32 tile = 0; tile < SIZE / TILE; tile++) {
        const uint4 k = load_channels(slot.keys, tile), q = load_channels(slot.queries, tile);
        const uint4 keys = {k.x, k.z, k.y, k.w}, queries = {q.x, q.z, q.y, q.w};
        mma_tf32(by_key[0], keys, k.x, k.y), mma_tf32(by_key[1], keys, k.z, k.w);
        mma_tf32(by_query[0], queries, k.x, k.y), mma_tf32(by_query[1], queries, k.z, k.w);
        squares[0] += square(q.x) + square(q.y), squares[1] += square(q.z) + square(q.w);
    }
    save_products(slot.to_change, by_key), save_products(slot.to_output, by_query);
    UNROLL for (float& sum : squares) sum = __shfl_sync(ALL_LANES, warp_sum<1, 4>(sum), lane() % 8 * 4);
    return lane() % CHUNK < 8 ? squares[0] : squares[1];
}

// Turns the products into weights. A lane follows one token's surprise through the tokens after it, by
// forward substitution. Every path between two tokens decays alike, so the decay is applied last.
DEVICE void find_weights(Slot& slot) {
    const u32 own = lane() % CHUNK;
    float changes[CHUNK], to_change[CHUNK], to_output[CHUNK];
    float since_own = 0.0f, since_start = 1.0f, until_own = 1.0f;
    UNROLL for (u32 token = 0; token < CHUNK; token++) {
        const float4 words = load<float4>(&slot.scales[token]);
        const TokenScales scales = {words.x, words.y, words.z, words.w};
        float overlaps[CHUNK], read = 0.0f;
        UNROLL for (u32 i = 0; i < token; i += 4) unpack(load<float4>(&slot.to_change[token][i]), overlaps + i);
        UNROLL for (u32 i = 0; i < token; i++) read += overlaps[i] * changes[i];
        changes[token] = scales.key * scales.beta * (token == own ? 1.0f : -scales.key * read);

        since_start *= scales.decay;
        since_own = token == own ? 1.0f : since_own * scales.decay;
        if (token == own) until_own = since_start;
        to_change[token] = ROUNDING * since_own * changes[token];
        to_output[token] = ROUNDING * since_own * scales.query * slot.to_output[token][own];
    }
    __syncwarp();
    if (lane() >= CHUNK) return;
    UNROLL for (u32 token = 0; token < CHUNK; token++) {
        slot.to_change[token][own] = to_change[token], slot.to_output[token][own] = to_output[token];
    }
    slot.key_reach[own] = until_own * slot.scales[own].key;
    slot.query_reach[own] = until_own * slot.scales[own].query;
    slot.change_left[own] = since_own;
    if (own == 0) slot.state_left = since_start;
}

DEVICE void prepare(const Delta& p, const float* queries, Slot& slot, Place place) {
    const u32 own = lane() % CHUNK;
    const u32 token_head = (place.token + min(own, place.left - 1)) * gridDim.y + blockIdx.y;
    const float alpha = p.alphas[token_head], beta = p.betas[token_head], rate = p.rates[blockIdx.y];
    fetch_rows(slot.queries, queries, p.pitch(), place, 0.0f);
    fetch_rows(slot.keys, queries + p.key_heads * SIZE, p.pitch(), place, 0.0f);
    wait_for_rows();
    const float query_squares = multiply_rows(slot);
    __syncwarp();

    // The tensor cores cut queries and keys short. A key's length is measured there too, which makes
    // up for that, and a query's scale does so on average. Past the span's end nothing decays.
    const Factors factors = make_factors(own < place.left ? decay_of(rate, alpha) : 1.0f, sigmoid(beta), query_squares,
                                         slot.to_change[own][own], 0.0f, p.epsilon, SIZE);
    if (lane() < CHUNK) {
        slot.scales[own] = {factors.decay, factors.beta, ROUNDING * factors.query_scale, factors.key_scale};
    }
    __syncwarp();
    find_weights(slot);
}

DEVICE TokenSums advance(CarriedState& state, const Slot& slot, const TokenSums& values) {
    const float state_left = slot.state_left;
    TokenSums by_key = {}, by_query = {};
    UNROLL for (u32 tile = 0; tile < SIZE / TILE; tile++) {
        state.read(tile, slot.keys, by_key), state.read(tile, slot.queries, by_query);
        UNROLL for (float& entry : state.tiles[tile]) entry *= state_left;
    }
    TokenSums surprises = by_key.times(slot.key_reach), changes = {};
    UNROLL for (u32 tile = 0; tile < CHUNK / TILE; tile++) {
        UNROLL for (u32 i = 0; i < 4; i++) surprises.tiles[tile][i] = values.tiles[tile][i] - surprises.tiles[tile][i];
    }
    changes.add_mixed(surprises.as_factors(), slot.to_change);

    TokenSums outputs = by_query.times(slot.query_reach);
    outputs.add_mixed(changes.as_factors(), slot.to_output);
    state.write(slot.keys, changes.times(slot.change_left).as_factors());
    return outputs;
}

KERNEL(delta_chunks, Delta) {
    start_next_kernel();
    const Recurrence span = p.states.recurrences[blockIdx.z];
    Slots<Slot>::prepare();
    if (uniform_warp() < PREPARERS) {
        const float* queries = p.input + p.key_head() * SIZE;
        prepare_chunks<Slot>(span, [&](Slot& slot, Place place) { prepare(p, queries, slot, place); });
    } else {
        float* outputs = blockIdx.z < p.whole_spans ? p.output + blockIdx.y * SIZE : nullptr;
        const float* values = p.input + (2 * p.key_heads + blockIdx.y) * SIZE;
        carry_state<Slot>(p.states, span, {values, p.pitch(), outputs, 1.0f},
                          [](auto&... operands) { return advance(operands...); });
    }
}
