// A few tokens of each sequence through four ops of a delta net layer: the convolution, the delta rule,
// each head's norm, and the gate. Apart, their time would be that of starting four kernels.
//
// The grid is `[heads][sequences]`, and a block has four threads for each value of a head. Both states
// are fetched while the last kernel runs.
#include <recurrent/delta_rule.cuh>
#include <recurrent/states.cuh>

struct DeltaStep {
    States recent;  // [taps - 1][channels], oldest first
    States states;  // [heads][size key channels][size]
    // By token. The channels are queries and keys [key_heads][size], and values [heads][size].
    const float *input, *alphas, *betas, *gates;
    const float* taps;   // [taps][channels]
    const float* rates;  // [heads]
    const float* norm;   // [size]
    // What each of the four ops gives.
    float *convolved, *recalled, *normed, *gated;
    u32 key_heads, has_tiled_heads;
    float epsilon, norm_epsilon;
    // The spans after so many are prefixes of those, and give only their states.
    u32 whole_spans, padding;
};

constexpr u32 MAX_SIZE = 128;
// A thread has four columns of the rows of one group.
constexpr u32 ROW_GROUPS = 16;
constexpr u32 MOST_ROWS = MAX_SIZE / ROW_GROUPS;

// The quarters of a block, each of which fetches one row of a token.
enum Part : u32 { QUERY, KEY, VALUE, GATE };

struct Token {
    float rows[4][MAX_SIZE];  // by `Part`
    float output[MAX_SIZE];
    Factors factors;
};

// The span's tokens follow.
struct Shared {
    // What each group's rows give to the key's and the query's reading of the state.
    float by_key[ROW_GROUPS][MAX_SIZE], by_query[ROW_GROUPS][MAX_SIZE];
    float change[MAX_SIZE];
};

DEVICE u32 size() { return CONSTANT(size); }

// A warp's sum over a head of `a * b`.
DEVICE float head_dot(const float* a, const float* b) {
    float sum = 0.0f;
    UNROLL for (u32 i = 0; i < MAX_SIZE; i += WARP) {
        if (i < size()) sum += a[i + lane()] * b[i + lane()];
    }
    return warp_sum(sum);
}

KERNEL(delta_step, DeltaStep) {
    start_next_kernel();
    const Recurrence span = p.states.recurrences[blockIdx.y];
    const u32 heads = gridDim.x, head = blockIdx.x, sharers = heads / p.key_heads;
    const u32 key_head = p.has_tiled_heads ? head % p.key_heads : head / sharers;
    const bool is_first_sharer = p.has_tiled_heads ? head < p.key_heads : head % sharers == 0;
    Shared& shared = *(Shared*)shared_memory();
    Token* tokens = (Token*)(&shared + 1);

    const u32 rows = size() / ROW_GROUPS, group = DIVIDED(4 * threadIdx.x, size),
              column = REMAINDER(4 * threadIdx.x, size);
    const u32 in_state = (head * size() + group * rows) * size() + column;
    const float* from = p.states.from(span);
    float state[MOST_ROWS][4];
    UNROLL for (u32 i = 0; i < MOST_ROWS; i++) {
        if (i < rows) unpack(from ? load<float4>(from + in_state + i * size()) : float4{}, state[i]);
    }

    const u32 part = DIVIDED(threadIdx.x, size), own = REMAINDER(threadIdx.x, size);
    const u32 channels = (2 * p.key_heads + heads) * size(), kept = CONSTANT(taps) - 1;
    const u32 channel = (part < VALUE ? part * p.key_heads + key_head : 2 * p.key_heads + head) * size() + own;
    const float* recent = p.recent.from(span);
    float earlier[MAX_TAPS - 1], taps[MAX_TAPS - 1];
    UNROLL for (u32 tap = 0; tap < MAX_TAPS - 1; tap++) {
        if (tap >= kept) continue;
        earlier[tap] = recent ? recent[tap * channels + channel] : 0.0f;
        taps[tap] = p.taps[tap * channels + channel];
    }
    const float last_tap = p.taps[kept * channels + channel], rate = p.rates[head], norm_weight = p.norm[own];
    const bool has_outputs = blockIdx.y < p.whole_spans;
    const auto head_of = [&](u32 token) { return (span.first_token + token) * heads + head; };
    wait_for_inputs();

    // Several tokens' loads are under way at once.
    const u32 own_head = head_of(min(threadIdx.x, span.len - 1));
    const float alpha = p.alphas[own_head], beta = p.betas[own_head];
    const float* source =
        part == GATE ? p.gates + head_of(0) * size() + own : p.input + span.first_token * channels + channel;
    const u32 pitch = part == GATE ? heads * size() : channels;
    UNROLL_4 for (u32 token = 0; token < span.len; token++) tokens[token].rows[part][own] = source[token * pitch];
    if (threadIdx.x < span.len) tokens[threadIdx.x].factors = {decay_of(rate, alpha), sigmoid(beta)};

    // The query, the key and the value are convolved in place.
    const bool owns_channel = part == VALUE || (part < VALUE && is_first_sharer);
    ROLLED for (u32 token = 0; token < span.len && part != GATE; token++) {
        float& held = tokens[token].rows[part][own];
        const float input = held;
        float sum = 0.0f;
        UNROLL for (u32 tap = 0; tap < MAX_TAPS - 1; tap++) {
            if (tap >= kept) continue;
            sum += taps[tap] * earlier[tap];
            earlier[tap] = tap + 1 < kept ? earlier[min(tap + 1, MAX_TAPS - 2)] : input;
        }
        held = activate(CONSTANT(activation), sum + last_tap * input);
        if (owns_channel && has_outputs) p.convolved[(span.first_token + token) * channels + channel] = held;
    }
    UNROLL for (u32 tap = 0; tap < MAX_TAPS - 1; tap++) {
        if (tap < kept && owns_channel) p.recent.to(span)[tap * channels + channel] = earlier[tap];
    }
    __syncthreads();

    ROLLED for (u32 index = uniform_warp(); index < span.len; index += warps()) {
        Token& token = tokens[index];
        const float *query = token.rows[QUERY], *key = token.rows[KEY];
        const float products[3] = {head_dot(query, query), head_dot(key, key), head_dot(query, key)};
        if (lane() != 0) continue;
        token.factors = make_factors(token.factors.decay, token.factors.beta, products[0], products[1], products[2],
                                     p.epsilon, size());
    }

    ROLLED for (u32 index = 0; index < span.len; index++) {
        Token& token = tokens[index];
        const float *query = token.rows[QUERY] + group * rows, *key = token.rows[KEY] + group * rows;
        float by_key[4] = {}, by_query[4] = {};
        UNROLL for (u32 i = 0; i < MOST_ROWS; i++) {
            if (i >= rows) continue;
            UNROLL for (u32 j = 0; j < 4; j++) by_key[j] += key[i] * state[i][j], by_query[j] += query[i] * state[i][j];
        }
        store(shared.by_key[group] + column, pack(by_key));
        store(shared.by_query[group] + column, pack(by_query));
        __syncthreads();

        if (part == 0) {
            float key_read = 0.0f, query_read = 0.0f;
            UNROLL for (u32 other = 0; other < ROW_GROUPS; other++) {
                key_read += shared.by_key[other][own], query_read += shared.by_query[other][own];
            }
            const float change = token.factors.change(token.rows[VALUE][own], key_read);
            shared.change[own] = change;
            token.output[own] = token.factors.output(query_read, change);
        }
        __syncthreads();

        float change[4];
        unpack(load<float4>(shared.change + column), change);
        const float decay = token.factors.decay;
        UNROLL for (u32 i = 0; i < MOST_ROWS; i++) {
            if (i >= rows) continue;
            UNROLL for (u32 j = 0; j < 4; j++) state[i][j] = decay * state[i][j] + key[i] * change[j];
        }
    }

    // The quarters finish the tokens' outputs in turn.
    ROLLED for (u32 index = part; index < span.len && has_outputs; index += 4) {
        const Token& token = tokens[index];
        const u32 in_output = head_of(index) * size() + own;
        const float recalled = token.output[own];
        const float mean_square = head_dot(token.output, token.output) * __fdividef(1.0f, size());
        const float normed = recalled * norm_weight * rsqrtf(mean_square + p.norm_epsilon);
        p.recalled[in_output] = recalled;
        p.normed[in_output] = normed;
        p.gated[in_output] = activate(CONSTANT(gate_activation), token.rows[GATE][own]) * normed;
    }
    UNROLL for (u32 i = 0; i < MOST_ROWS; i++) {
        if (i < rows) store(p.states.to(span) + in_state + i * size(), pack(state[i]));
    }
}
