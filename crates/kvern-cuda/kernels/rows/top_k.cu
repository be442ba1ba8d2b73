// The highest values of a row with their columns, and the sum of a softmax over the row.
//
// The grid is `[slices][rows]`. A thread's columns in a slice are a *cell*, and each block finds the
// highest value of each of its cells. A row's last block to do so goes on alone.
//
// It deals the cells out to groups. The `count`-th highest of the groups' own highest values is a
// threshold that at least `count` values reach, and seldom many more. Those are listed and ranked.
// If the list overflows, it gives a higher threshold.
#include <common.cuh>

constexpr u32 THREADS = 1024;
constexpr u32 GROUPS = 2 * MAX_TOP_K;
// The loads that a thread has under way together, and the values in a cell.
constexpr u32 AT_ONCE = 16;
constexpr u32 SLICE_COLUMNS = AT_ONCE * THREADS;

struct Slice {
    float cells[THREADS];  // the highest value of each
    float highest;
    float sum;  // of `exp(value - highest)`, or NaN if a value is not finite
};

struct TopK {
    const float* input;  // [rows][width]
    float* output;       // [rows][2 * count + 1]
    Slice* slices;       // [rows][slices]
    u32* counters;       // [rows]
    u32 width, count;
};

// An entry is a value and its column, in an integer that is greater for the one that ranks first.
struct Shared {
    u64 entries[THREADS];
    u64 ranked[MAX_TOP_K];
    float highest[WARP], sums[WARP];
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

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE u32 column_of(u32 slice, u32 index) { return slice * SLICE_COLUMNS + index * THREADS + threadIdx.x; }

// The thread's cell of a slice, with minus infinity beyond the row's end.
DEVICE void load_cell(const TopK& p, u32 slice, float (&values)[AT_ONCE]) {
    const float* row = p.input + u64(blockIdx.y) * p.width;
    UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
        values[i] = column_of(slice, i) < p.width ? row[column_of(slice, i)] : minus_infinity();
    }
}

// The block sums up its own slice.
DEVICE void summarise(const TopK& p, Shared& shared, Slice& slice) {
    float values[AT_ONCE], best = minus_infinity();
    load_cell(p, blockIdx.x, values);
    UNROLL for (u32 i = 0; i < AT_ONCE; i++) best = fmaxf(best, values[i]);
    slice.cells[threadIdx.x] = best;
    // The block has a warp for each lane, so no 0 joins the values.
    const float highest = block_max(best, shared.highest);
    float sum = 0.0f;
    UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
        if (column_of(blockIdx.x, i) >= p.width) continue;
        const bool is_finite = fabsf(values[i]) <= 3.40282347e38f;
        sum += is_finite ? fast_exp2((values[i] - highest) * LOG2_E) : __uint_as_float(0x7fc00000);
    }
    sum = block_sum(sum, shared.sums);
    if (threadIdx.x == 0) slice.highest = highest, slice.sum = sum;
}

// The highest values of the thread's cells in some slices, with minus infinity beyond the last.
DEVICE void load_highest(const Slice* slices, u32 first, float (&values)[AT_ONCE]) {
    UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
        values[i] = first + i < gridDim.x ? __ldcg(slices[first + i].cells + threadIdx.x) : minus_infinity();
    }
}

// An entry that ranks no higher than the thread's best. It names the last column of that one's cell.
DEVICE u64 own_best(const Slice* slices) {
    u64 best = 0;
    ROLLED for (u32 first = 0; first < gridDim.x; first += AT_ONCE) {
        float highest[AT_ONCE];
        load_highest(slices, first, highest);
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) best =
            greater(best, entry_of(highest[i], column_of(first + i, AT_ONCE - 1)));
    }
    return best;
}

// The thread lists its values that reach a threshold, as far as there is room. It reads only the cells that have one.
DEVICE void list_entries(const TopK& p, Shared& shared, const Slice* slices, u64 threshold) {
    ROLLED for (u32 first = 0; first < gridDim.x; first += AT_ONCE) {
        float values[AT_ONCE];
        load_highest(slices, first, values);
        u32 wanted = 0;
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) wanted |= u32(values[i] >= value_of(threshold)) << i;
        ROLLED for (; wanted != 0; wanted &= wanted - 1) {
            const u32 slice = first + __ffs(wanted) - 1;
            load_cell(p, slice, values);
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
                const u64 entry = entry_of(values[i], column_of(slice, i));
                if (entry < threshold) continue;
                const u32 index = atomicAdd(&shared.reached, 1u);
                if (index < THREADS) shared.entries[index] = entry;
            }
        }
    }
}

// Every warp finds the row's sum for itself.
DEVICE float join_sums(const Slice* slices, float highest) {
    float sum = 0.0f;
    ROLLED for (u32 i = lane(); i < gridDim.x; i += WARP) {
        sum += __ldcg(&slices[i].sum) * fast_exp2((__ldcg(&slices[i].highest) - highest) * LOG2_E);
    }
    return warp_sum(sum);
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
    Slice* slices = p.slices + u64(blockIdx.y) * gridDim.x;
    start_next_kernel();
    wait_for_inputs();
    summarise(p, shared, slices[blockIdx.x]);
    if (!is_last_block(p.counters + blockIdx.y, gridDim.x)) return;

    shared.entries[threadIdx.x] = own_best(slices);
    __syncthreads();
    ROLLED for (u32 other = threadIdx.x + GROUPS; other < THREADS && threadIdx.x < GROUPS; other += GROUPS) {
        shared.entries[threadIdx.x] = greater(shared.entries[threadIdx.x], shared.entries[other]);
    }
    __syncthreads();
    rank_entries(shared, GROUPS, p.count);

    float* output = p.output + u64(blockIdx.y) * (2 * p.count + 1);
    const float sum = join_sums(slices, value_of(shared.ranked[0]));
    if (threadIdx.x == 0) output[2 * p.count] = sum > 0.0f ? sum : 0.0f;
    if (!(sum > 0.0f)) return;

    u32 reached;
    do {
        const u64 threshold = shared.ranked[p.count - 1];
        if (threadIdx.x == 0) shared.reached = 0;
        __syncthreads();
        list_entries(p, shared, slices, threshold);
        __syncthreads();
        reached = shared.reached;
        rank_entries(shared, min(reached, THREADS), p.count);
    } while (reached > THREADS);

    if (threadIdx.x < p.count) {
        output[threadIdx.x] = value_of(shared.ranked[threadIdx.x]);
        output[p.count + threadIdx.x] = ~u32(shared.ranked[threadIdx.x]);
    }
}
