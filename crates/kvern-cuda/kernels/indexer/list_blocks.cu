// Lists each token's best blocks in ascending order. The grid is `[the pass's tokens]`.
#include <indexer/index.cuh>

struct ListBlocks {
    Index index;
    float* lists;  // [tokens][budget]
};

constexpr u32 BINS = 256;

// The lowest score that is chosen, and how many blocks with just that score are.
struct Cut {
    u32 score, ties;
};

struct Shared {
    u32 bins[BINS];
    Cut cut;
    uint2 counts[WARP];  // by warp: its scores above the cut, and on it
};

// The sum of the values of the lanes below this one.
DEVICE u32 sum_below(u32 own) {
    u32 sum = own;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 other = __shfl_sync(ALL_LANES, sum, (lane() - distance) % WARP);
        if (lane() >= distance) sum += other;
    }
    return sum - own;
}

// A token's scores, which a thread reads four at a time. Their row is whole pages long.
struct Scores {
    const u32* row;
    u32 count;

    DEVICE uint4 four(u32 first) const { return first < count ? load<uint4>(row + first) : uint4{}; }

    // Calls `visit(block, score)` for those of the four that exist.
    template <class Visit> DEVICE void for_each(u32 first, uint4 four, Visit visit) const {
        u32 own[4];
        unpack(four, own);
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (first + i < count) visit(first + i, own[i]);
        }
    }

    // How many of the four are above the cut, and how many on it.
    DEVICE uint2 tally(u32 first, uint4 four, Cut cut) const {
        uint2 found = {};
        for_each(first, four, [&](u32, u32 score) { found.x += score > cut.score, found.y += score == cut.score; });
        return found;
    }
};

// A warp finds the bin in which the count from the top reaches `cut.ties`, and empties all the bins.
DEVICE void narrow_cut(Cut cut, u32 shift, Shared& shared) {
    constexpr u32 OWN = BINS / WARP;
    const u32 top = BINS - 1 - OWN * lane();
    u32 own[OWN], total = 0;
    UNROLL for (u32 i = 0; i < OWN; i++) {
        own[i] = shared.bins[top - i];
        total += own[i];
        shared.bins[top - i] = 0;
    }
    u32 above = sum_below(total);
    UNROLL for (u32 i = 0; i < OWN; i++) {
        if (above < cut.ties && above + own[i] >= cut.ties)
            shared.cut = {cut.score | (top - i) << shift, cut.ties - above};
        above += own[i];
    }
}

// Finds the score a byte at a time, from the highest, by counting those that share the bytes so far.
DEVICE Cut find_cut(const Scores& scores, u32 budget, Shared& shared) {
    constexpr u32 AT_ONCE = 4;
    const u32 step = 4 * blockDim.x;
    Cut cut = {0, budget};
    if (threadIdx.x < BINS) shared.bins[threadIdx.x] = 0;
    __syncthreads();
    ROLLED for (u32 shift = 24; shift <= 24; shift -= 8) {
        ROLLED for (u32 first = 4 * threadIdx.x; first < scores.count; first += AT_ONCE * step) {
            uint4 fours[AT_ONCE];
            UNROLL for (u32 n = 0; n < AT_ONCE; n++) fours[n] = scores.four(first + n * step);
            UNROLL for (u32 n = 0; n < AT_ONCE; n++) {
                scores.for_each(first + n * step, fours[n], [&](u32, u32 score) {
                    const u32 bin = (score ^ cut.score) >> shift;
                    if (bin < BINS) atomicAdd(shared.bins + bin, 1u);
                });
            }
        }
        __syncthreads();
        if (uniform_warp() == 0) narrow_cut(cut, shift, shared);
        __syncthreads();
        cut = shared.cut;
    }
    return cut;
}

KERNEL(list_blocks, ListBlocks) {
    start_next_kernel();
    const Index& index = p.index;
    const u32 token = index.first_token + blockIdx.x;
    const Scores scores = {index.scores + blockIdx.x * index.stride, Index::blocks(index.segment_of(token), token)};
    float* list = p.lists + u64(token) * index.budget;
    wait_for_inputs();
    if (scores.count <= index.budget) {
        for (u32 i = threadIdx.x; i < index.budget; i += blockDim.x) list[i] = i < scores.count ? i : 0;
        return;
    }
    Shared& shared = *(Shared*)shared_memory();
    const Cut cut = find_cut(scores, index.budget, shared);

    // Each warp takes a range of the blocks, first to count those that it will list.
    const u32 steps = divide_up(scores.count, 4 * blockDim.x);
    const auto first_of = [&](u32 step) { return 4 * ((warp() * steps + step) * WARP + lane()); };
    uint2 seen = {};
    UNROLL_4 for (u32 step = 0; step < steps; step++) {
        const uint2 own = scores.tally(first_of(step), scores.four(first_of(step)), cut);
        seen = {seen.x + own.x, seen.y + own.y};
    }
    seen = {__reduce_add_sync(ALL_LANES, seen.x), __reduce_add_sync(ALL_LANES, seen.y)};
    if (lane() == 0) shared.counts[warp()] = seen;
    __syncthreads();
    seen = lane() < warp() ? shared.counts[lane()] : uint2{};
    seen = {__reduce_add_sync(ALL_LANES, seen.x), __reduce_add_sync(ALL_LANES, seen.y)};

    UNROLL_2 for (u32 step = 0; step < steps; step++) {
        const uint4 four = scores.four(first_of(step));
        const uint2 own = scores.tally(first_of(step), four, cut);
        // One step's two counts fit the halves of a word.
        const u32 both = own.x | own.y << 16, below = sum_below(both), all = __reduce_add_sync(ALL_LANES, both);
        u32 above = seen.x + (below & 0xffff), ties = seen.y + (below >> 16);
        scores.for_each(first_of(step), four, [&](u32 block, u32 score) {
            if (score > cut.score || (score == cut.score && ties < cut.ties)) list[above + min(ties, cut.ties)] = block;
            above += score > cut.score;
            ties += score == cut.score;
        });
        seen = {seen.x + (all & 0xffff), seen.y + (all >> 16)};
    }
}
