// The routed experts that any of a few tokens have chosen, each listed once. Every block finds them for itself.
#pragma once
#include <experts/router.cuh>

// It lies in shared memory, after the rings.
struct Chosen {
    Choice choices[FEW_TOKENS][WARP];
    u32 count, padding[3];

    // `[experts][FEW_TOKENS]`: one more than the slot in which a token has the expert, or 0.
    DEVICE u8* slots() { return (u8*)(this + 1); }
    // `[count]`, in the order of their numbers.
    DEVICE u32* listed() { return (u32*)(slots() + FEW_TOKENS * experts()); }

    static DEVICE Chosen& of_block() { return *(Chosen*)(shared_memory() + CONSTANT(ring_bytes)); }
    // Of all that, in a multiple of 16 bytes.
    DEVICE u8* end() { return (u8*)(listed() + 4 * divide_up(experts(), 4)); }

    // The block does this, before a barrier.
    DEVICE void clear() {
        static_assert(FEW_TOKENS == sizeof(uint4));
        ROLLED for (u32 expert = threadIdx.x; expert < experts(); expert += blockDim.x)
            store(slots() + FEW_TOKENS * expert, uint4{});
    }

    // And this, once the logits are there.
    DEVICE void fill(const Router& router, u32 tokens) {
        const u32 own_warp = uniform_warp();
        ROLLED for (u32 token = own_warp; token < tokens; token += warps()) {
            const Choice choice = router.choose(token, used());
            choices[token][lane()] = choice;
            if (lane() < used()) slots()[FEW_TOKENS * choice.expert + token] = lane() + 1;
        }
        __syncthreads();
        if (own_warp == 0) list();
        __syncthreads();
    }

    DEVICE void list() {
        u32 found = 0;
        UNROLL_8 for (u32 first = 0; first < experts(); first += WARP) {
            const u32 expert = first + lane();
            const uint4 own = expert < experts() ? load<uint4>(slots() + FEW_TOKENS * expert) : uint4{};
            const bool is_chosen = (own.x | own.y | own.z | own.w) != 0;
            const u32 all = __ballot_sync(ALL_LANES, is_chosen);
            if (is_chosen) listed()[found + __popc(all & ((1u << lane()) - 1))] = expert;
            found += __popc(all);
        }
        if (lane() == 0) count = found;
    }

    // The slot in which a token has listed expert `index`, or the shared one. `NONE` if it has not chosen it.
    DEVICE u32 slot_of(u32 index, bool is_shared, u32 token) {
        return is_shared ? used() : slots()[FEW_TOKENS * listed()[index] + token] - 1u;
    }
};
