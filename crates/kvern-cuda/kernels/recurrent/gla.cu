// Gated linear attention, for heads of `SIZE`: the plain recurrence in f32, which is exact for gates
// of 0 and 1 and does not depend on how a sequence is split.
//
// The grid is `[strips of columns][heads][sequences]`. The state stays in registers, 4 rows by 4
// columns in each thread, and only the outputs need sums across threads.
#include <recurrent/states.cuh>

struct Gla {
    States states;  // [heads][SIZE key channels][SIZE]
    const float *queries, *keys, *values, *gates;
    float* output;
    float scale;
    u32 padding;
};

constexpr u32 WARPS = 8, THREADS = WARPS * WARP;
constexpr u32 ROWS = 4, COLUMNS = 4;
constexpr u32 ROW_THREADS = SIZE / ROWS, COLUMN_THREADS = THREADS / ROW_THREADS;
constexpr u32 STRIP = COLUMN_THREADS * COLUMNS;

struct Stage {
    float queries[STAGE_TOKENS][SIZE], keys[STAGE_TOKENS][SIZE], gates[STAGE_TOKENS][SIZE];
    float values[STAGE_TOKENS][STRIP];
};

// A thread's part of the state, from `row` of the head and `column` of the strip.
struct State {
    u32 row, column;
    float entries[ROWS][COLUMNS];

    DEVICE u32 offset(u32 i) const { return (blockIdx.y * SIZE + row + i) * SIZE + STRIP * blockIdx.x + column; }

    DEVICE State(const float* from, u32 row, u32 column) : row(row), column(column) {
        UNROLL for (u32 i = 0; i < ROWS; i++) unpack(from ? load<float4>(from + offset(i)) : float4{}, entries[i]);
    }

    DEVICE void save(float* to) const { UNROLL for (u32 i = 0; i < ROWS; i++) store(to + offset(i), pack(entries[i])); }

    // Takes one token, and gives this thread's share of its columns' outputs.
    DEVICE void step(const float* query, const float* key, const float* gate, const float* value, float* shares) {
        float q[ROWS], k[ROWS], g[ROWS], v[COLUMNS];
        unpack(load<float4>(query + row), q), unpack(load<float4>(key + row), k), unpack(load<float4>(gate + row), g);
        unpack(load<float4>(value + column), v);
        UNROLL for (u32 i = 0; i < ROWS; i++) {
            UNROLL for (u32 j = 0; j < COLUMNS; j++) {
                entries[i][j] = g[i] * entries[i][j] + k[i] * v[j];
                shares[j] = i == 0 ? q[i] * entries[i][j] : shares[j] + q[i] * entries[i][j];
            }
        }
    }
};

// The time is that of moving the state, so neighbouring lanes take neighbouring columns.
DEVICE void take_few(const Gla& p, const Recurrence& span, u64 head) {
    State state(p.states.from(span), threadIdx.x / COLUMN_THREADS * ROWS, threadIdx.x % COLUMN_THREADS * COLUMNS);
    wait_for_inputs();
    ROLLED for (u32 token = 0; token < span.len; token++, head += gridDim.y * SIZE) {
        const u64 strip = head + STRIP * blockIdx.x;
        float shares[COLUMNS];
        state.step(p.queries + head, p.keys + head, p.gates + head, p.values + strip, shares);
        if (token + 1 == span.len) state.save(p.states.to(span));

        float* sums = (float*)shared_memory();  // [WARPS][STRIP]
        UNROLL for (float& share : shares) share = warp_sum<COLUMN_THREADS>(share);
        if (token > 0) __syncthreads();
        if (lane() < COLUMN_THREADS) store(sums + STRIP * warp() + state.column, pack(shares));
        __syncthreads();
        if (threadIdx.x >= STRIP) continue;
        float sum = 0.0f;
        UNROLL for (u32 source = 0; source < WARPS; source++) sum += sums[STRIP * source + threadIdx.x];
        p.output[strip + threadIdx.x] = p.scale * sum;
    }
}

// The time is that of the arithmetic, so a column's threads share a warp, and need no barrier.
DEVICE void take_sequence(const Gla& p, const Recurrence& span, u64 head) {
    // So many tokens give each of a column's lanes one output.
    constexpr u32 GROUP_TOKENS = ROW_THREADS / COLUMNS;
    State state(p.states.from(span), threadIdx.x % ROW_THREADS * ROWS, threadIdx.x / ROW_THREADS * COLUMNS);
    wait_for_inputs();
    const u32 pitch = gridDim.y * SIZE;
    float* output = p.output + head + STRIP * blockIdx.x + state.column + lane() % COLUMNS;
    // A token with a gate of 1 and nothing else leaves the state as it is.
    const auto fill = [&](Stage& stage, u32 first) {
        const u64 start = head + u64(first) * pitch;
        stage_rows<THREADS>(stage.queries, p.queries + start, pitch, span.len - first, 0.0f);
        stage_rows<THREADS>(stage.keys, p.keys + start, pitch, span.len - first, 0.0f);
        stage_rows<THREADS>(stage.gates, p.gates + start, pitch, span.len - first, 1.0f);
        stage_rows<THREADS>(stage.values, p.values + start + STRIP * blockIdx.x, pitch, span.len - first, 0.0f);
    };
    // A group's shares are summed during the next group, whose arithmetic hides the shuffles.
    float shares[ROW_THREADS] = {};
    u32 own_token = NONE;
    const auto finish_group = [&](float sum) {
        if (own_token < span.len) output[u64(own_token) * pitch] = p.scale * sum;
    };
    for_each_stage<Stage>(span.len, fill, [&](const Stage& stage, u32 first) {
        // Unrolled, a stage would not fit the instruction cache.
        ROLLED for (u32 group = 0; group < STAGE_TOKENS; group += GROUP_TOKENS) {
            const float sum = gather_sums<ROW_THREADS>(shares);
            UNROLL for (u32 n = 0; n < GROUP_TOKENS; n++) {
                const u32 t = group + n;
                state.step(stage.queries[t], stage.keys[t], stage.gates[t], stage.values[t], shares + n * COLUMNS);
            }
            finish_group(sum);
            own_token = first + group + lane() % ROW_THREADS / COLUMNS;
        }
    });
    finish_group(gather_sums<ROW_THREADS>(shares));
    state.save(p.states.to(span));
}

KERNEL(gla, Gla) {
    start_next_kernel();
    const Recurrence span = p.states.recurrences[blockIdx.z];
    const u64 head = (u64(span.first_token) * gridDim.y + blockIdx.y) * SIZE;
    if (CONSTANT(has_short_spans)) take_few(p, span, head);
    else take_sequence(p, span, head);
}
