// What `align.cu` prepares for the prefill kernels.
//
// Prefill works wholly in the codes' rotated space, so queries, sinks and open rows are rotated
// into it. Sealed keys are also taken relative to one key of the segment, its *centre*. That changes
// no softmax, and spares f16 any large offset that all keys share. Segments that share their panels
// (`expanded.cuh`) all take the first one's centre.
#pragma once
#include <attention/octets.cuh>
#include <attention/partials.cuh>

// The sealed pages whose means are rotated at a time.
constexpr u32 MEAN_PAGES = 8;

struct PrefillInputs {
    const u32* segments;  // those that prefill takes
    u16* queries;         // [tokens][heads][the keys' window], scaled, and in the keys' order
    u8* slots;            // [listed segments]: a slot's sinks and open rows, keys in paired order
};

DEVICE const u16* centre_key(const Cache& cache, const Segment& segment, u32 kv_head) {
    return (const u16*)(cache.open_slot(segment) + cache.pages(KEYS).open_row(kv_head, segment.position % PAGE_TOKENS));
}
