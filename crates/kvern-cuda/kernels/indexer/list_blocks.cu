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

// Finds the score a byte at a time, from the highest, by counting those that share the bytes so far.
DEVICE Cut find_cut(const u32* scores, u32 count, u32 budget, Shared& shared) {
    Cut cut = {0, budget};
    ROLLED for (u32 shift = 24; shift <= 24; shift -= 8) {
        if (threadIdx.x < BINS) shared.bins[threadIdx.x] = 0;
        __syncthreads();
        UNROLL_4 for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
            const u32 bin = (scores[i] ^ cut.score) >> shift;
            if (bin < BINS) atomicAdd(shared.bins + bin, 1u);
        }
        __syncthreads();
        if (threadIdx.x < BINS && shared.bins[threadIdx.x] != 0) {
            u32 above = 0;
            UNROLL_8 for (u32 bin = threadIdx.x + 1; bin < BINS; bin++) above += shared.bins[bin];
            if (above < cut.ties && above + shared.bins[threadIdx.x] >= cut.ties)
                shared.cut = {cut.score | threadIdx.x << shift, cut.ties - above};
        }
        __syncthreads();
        cut = shared.cut;
    }
    return cut;
}

KERNEL(list_blocks, ListBlocks) {
    start_next_kernel();
    const Index& index = p.index;
    const u32 token = index.first_token + blockIdx.x, count = Index::blocks(index.segment_of(token), token);
    const u32* scores = index.scores + blockIdx.x * index.stride;
    float* list = p.lists + u64(token) * index.budget;
    wait_for_inputs();
    if (count <= index.budget) {
        for (u32 i = threadIdx.x; i < index.budget; i += blockDim.x) list[i] = i < count ? i : 0;
        return;
    }
    Shared& shared = *(Shared*)shared_memory();
    const Cut cut = find_cut(scores, count, index.budget, shared);

    // Each warp takes a range of the blocks, first to count those that it will list.
    const u32 share = divide_up(count, blockDim.x) * WARP, start = uniform_warp() * share,
              end = min(start + share, count);
    const auto votes = [&](u32 first) {
        const bool exists = first + lane() < end;
        const u32 score = exists ? scores[first + lane()] : 0;
        return uint2{__ballot_sync(ALL_LANES, score > cut.score),
                     __ballot_sync(ALL_LANES, exists && score == cut.score)};
    };
    uint2 seen = {};
    UNROLL_4 for (u32 first = start; first < end; first += WARP) {
        const uint2 own = votes(first);
        seen.x += __popc(own.x), seen.y += __popc(own.y);
    }
    if (lane() == 0) shared.counts[warp()] = seen;
    __syncthreads();
    seen = {};
    for (u32 earlier = 0; earlier < warp(); earlier++)
        seen.x += shared.counts[earlier].x, seen.y += shared.counts[earlier].y;
    UNROLL_4 for (u32 first = start; first < end; first += WARP) {
        const uint2 own = votes(first);
        const u32 bit = 1u << lane(), above = seen.x + __popc(own.x & (bit - 1)),
                  ties = seen.y + __popc(own.y & (bit - 1));
        if (own.x & bit || (own.y & bit && ties < cut.ties)) list[above + min(ties, cut.ties)] = first + lane();
        seen.x += __popc(own.x), seen.y += __popc(own.y);
    }
}
