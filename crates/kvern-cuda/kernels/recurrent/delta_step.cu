// One token of each sequence through four ops of a delta net layer: the convolution, the delta rule,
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
};

constexpr u32 MAX_SIZE = 128;
// A thread has four columns of the rows of one group.
constexpr u32 ROW_GROUPS = 16;
constexpr u32 MOST_ROWS = MAX_SIZE / ROW_GROUPS;

struct Shared {
    float query[MAX_SIZE], key[MAX_SIZE], value[MAX_SIZE];
    // What each group's rows give to the key's and the query's reading of the state.
    float by_key[ROW_GROUPS][MAX_SIZE], by_query[ROW_GROUPS][MAX_SIZE];
    float change[MAX_SIZE], output[MAX_SIZE];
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

    const u32 rows = size() / ROW_GROUPS, group = DIVIDED(4 * threadIdx.x, size),
              column = REMAINDER(4 * threadIdx.x, size);
    const u32 in_state = (head * size() + group * rows) * size() + column;
    const float* from = p.states.from(span);
    float state[MOST_ROWS][4];
    UNROLL for (u32 i = 0; i < MOST_ROWS; i++) {
        if (i < rows) unpack(from ? load<float4>(from + in_state + i * size()) : float4{}, state[i]);
    }

    // The block's first three quarters convolve the query, the key and the value, and the last only looks on.
    const u32 part = DIVIDED(threadIdx.x, size), own = REMAINDER(threadIdx.x, size);
    const u32 channels = (2 * p.key_heads + heads) * size(), kept = CONSTANT(taps) - 1;
    const u32 channel = (part < 2 ? part * p.key_heads + key_head : 2 * p.key_heads + head) * size() + own;
    const float* recent = p.recent.from(span);
    float earlier[MAX_TAPS - 1], sum = 0.0f;
    UNROLL for (u32 tap = 0; tap < MAX_TAPS - 1; tap++) {
        if (tap >= kept) continue;
        earlier[tap] = recent ? recent[tap * channels + channel] : 0.0f;
        sum += p.taps[tap * channels + channel] * earlier[tap];
    }
    const float last_tap = p.taps[kept * channels + channel], rate = p.rates[head], norm_weight = p.norm[own];
    wait_for_inputs();

    const u64 token = span.first_token, in_output = (token * heads + head) * size() + own;
    const float input = p.input[token * channels + channel], gate = p.gates[in_output];
    const float decay = decay_of(rate, p.alphas[token * heads + head]), beta = sigmoid(p.betas[token * heads + head]);
    const float convolved = activate(CONSTANT(activation), sum + last_tap * input);
    if (part < 3) (part == 0 ? shared.query : part == 1 ? shared.key : shared.value)[own] = convolved;
    if (part == 2 || (part < 2 && is_first_sharer)) {
        p.convolved[token * channels + channel] = convolved;
        float* to = p.recent.to(span) + channel;
        UNROLL for (u32 tap = 1; tap < MAX_TAPS - 1; tap++) {
            if (tap < kept) to[(tap - 1) * channels] = earlier[tap];
        }
        to[(kept - 1) * channels] = input;
    }
    __syncthreads();

    float key[MOST_ROWS], by_key[4] = {}, by_query[4] = {};
    UNROLL for (u32 i = 0; i < MOST_ROWS; i++) {
        if (i >= rows) continue;
        key[i] = shared.key[group * rows + i];
        const float query = shared.query[group * rows + i];
        UNROLL for (u32 j = 0; j < 4; j++) by_key[j] += key[i] * state[i][j], by_query[j] += query * state[i][j];
    }
    store(shared.by_key[group] + column, pack(by_key));
    store(shared.by_query[group] + column, pack(by_query));
    Factors factors = {};
    if (part == 0) {
        factors = make_factors(decay, beta, head_dot(shared.query, shared.query), head_dot(shared.key, shared.key),
                               head_dot(shared.query, shared.key), p.epsilon, size());
    }
    __syncthreads();

    if (part == 0) {
        float key_read = 0.0f, query_read = 0.0f;
        UNROLL for (u32 other = 0; other < ROW_GROUPS; other++) {
            key_read += shared.by_key[other][own], query_read += shared.by_query[other][own];
        }
        const float change = factors.change(shared.value[own], key_read);
        shared.change[own] = change;
        shared.output[own] = factors.output(query_read, change);
    }
    __syncthreads();

    // The last quarter finishes the output, while the others store the state.
    if (part == 3) {
        const float recalled = shared.output[own];
        const float mean_square = head_dot(shared.output, shared.output) * __fdividef(1.0f, size());
        const float normed = recalled * norm_weight * rsqrtf(mean_square + p.norm_epsilon);
        p.recalled[in_output] = recalled;
        p.normed[in_output] = normed;
        p.gated[in_output] = activate(CONSTANT(gate_activation), gate) * normed;
    }
    float change[4];
    unpack(load<float4>(shared.change + column), change);
    UNROLL for (u32 i = 0; i < MOST_ROWS; i++) {
        if (i >= rows) continue;
        UNROLL for (u32 j = 0; j < 4; j++) state[i][j] = decay * state[i][j] + key[i] * change[j];
        store(p.states.to(span) + in_state + i * size(), pack(state[i]));
    }
}
