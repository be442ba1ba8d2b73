// The highest values of a row with their columns, and the sum of a softmax over the row. A block
// takes a row.
//
// The columns are dealt out to groups. The `count`-th highest of the groups' own highest values is
// a threshold that at least `count` values reach, and seldom many more. Those are listed and ranked.
// If the list overflows, it gives a higher threshold.
#include <common.cuh>

struct TopK {
    const float* input;  // [rows][width]
    float* output;       // [rows][2 * count + 1]
    u32 width, count;
};

constexpr u32 THREADS = 1024;
constexpr u32 GROUPS = 2 * MAX_TOP_K;
// The loads that a thread has under way together.
constexpr u32 AT_ONCE = 16;

// An entry is a value and its column, in an integer that is greater for the one that ranks first.
struct Shared {
    u64 entries[THREADS];
    u64 ranked[MAX_TOP_K];
    float sums[WARP];
    u32 reached;
};

DEVICE u64 entry_of(float value, u32 column) {
    const u32 bits = __float_as_uint(value);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~column;
}

DEVICE float value_of(u64 entry) {
    const u32 key = entry >> 32;
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

DEVICE u64 greater(u64 a, u64 b) { return a > b ? a : b; }

// Calls `visit(value, column)` for a thread's columns, in ascending order.
template <class Visit> DEVICE void for_each_value(const TopK& p, Visit visit) {
    const float* row = p.input + u64(blockIdx.x) * p.width;
    ROLLED for (u32 first = threadIdx.x; first < p.width; first += AT_ONCE * THREADS) {
        float values[AT_ONCE];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) values[i] = row[min(first + i * THREADS, p.width - 1)];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            if (first + i * THREADS < p.width) visit(values[i], first + i * THREADS);
        }
    }
}

// The block puts the best `count` of the first `listed` entries in order.
DEVICE void rank_entries(Shared& shared, u32 listed, u32 count) {
    if (threadIdx.x < listed) {
        const u64 own = shared.entries[threadIdx.x];
        u32 rank = 0;
        UNROLL_8 for (u32 other = 0; other < listed; other++) rank += shared.entries[other] > own;
        if (rank < count) shared.ranked[rank] = own;
    }
    __syncthreads();
}

KERNEL(top_k, TopK) {
    Shared& shared = *(Shared*)shared_memory();
    start_next_kernel();
    wait_for_inputs();

    // A thread with no column ranks after all others.
    float best = __uint_as_float(0xff800000);
    u32 best_column = threadIdx.x;
    bool is_finite = true;
    for_each_value(p, [&](float value, u32 column) {
        is_finite &= fabsf(value) <= 3.40282347e38f;
        if (value > best) best = value, best_column = column;
    });
    shared.entries[threadIdx.x] = entry_of(best, best_column);
    float* output = p.output + u64(blockIdx.x) * (2 * p.count + 1);
    if (__syncthreads_or(!is_finite)) {
        if (threadIdx.x == 0) output[2 * p.count] = 0.0f;
        return;
    }
    ROLLED for (u32 other = threadIdx.x + GROUPS; other < THREADS && threadIdx.x < GROUPS; other += GROUPS) {
        shared.entries[threadIdx.x] = greater(shared.entries[threadIdx.x], shared.entries[other]);
    }
    __syncthreads();
    rank_entries(shared, GROUPS, p.count);

    const float highest = value_of(shared.ranked[0]);
    float sum;
    u32 reached;
    do {
        const u64 threshold = shared.ranked[p.count - 1];
        const float lowest = value_of(threshold);
        if (threadIdx.x == 0) shared.reached = 0;
        __syncthreads();
        sum = 0.0f;
        for_each_value(p, [&](float value, u32 column) {
            sum += fast_exp2((value - highest) * LOG2_E);
            if (value < lowest || entry_of(value, column) < threshold) return;
            const u32 index = atomicAdd(&shared.reached, 1u);
            if (index < THREADS) shared.entries[index] = entry_of(value, column);
        });
        __syncthreads();
        reached = shared.reached;
        rank_entries(shared, min(reached, THREADS), p.count);
    } while (reached > THREADS);

    sum = block_sum(sum, shared.sums);
    if (threadIdx.x < p.count) {
        output[threadIdx.x] = value_of(shared.ranked[threadIdx.x]);
        output[p.count + threadIdx.x] = ~u32(shared.ranked[threadIdx.x]);
    }
    if (threadIdx.x == 0) output[2 * p.count] = sum;
}
