// The last token of each block stores its key. The grid is `[tokens]`.
#include <indexer/index.cuh>

struct StoreKeys {
    Index index;
    const float* keys;   // [tokens][size]
    const float* turns;  // [pairs][cos, sin]
    u32 pairs, padding;
};

KERNEL(store_keys, StoreKeys) {
    start_next_kernel();
    const Segment segment = p.index.segment_of(blockIdx.x);
    const u32 size = CONSTANT(size), row = Index::position(segment, blockIdx.x) % PAGE_TOKENS;
    wait_for_inputs();
    if ((row + 1) % BLOCK_TOKENS != 0) return;
    const float* key = p.keys + u64(blockIdx.x) * size;
    u16* stored = p.index.page(segment, segment.page_index()) + row / BLOCK_TOKENS * size;
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) {
        float value = key[i];
        if (i < 2 * p.pairs) {
            const u32 pair = i < p.pairs ? i : i - p.pairs;
            const float cosine = p.turns[2 * pair], sine = p.turns[2 * pair + 1], a = key[pair],
                        b = key[pair + p.pairs];
            value = i < p.pairs ? a * cosine - b * sine : a * sine + b * cosine;
        }
        stored[i] = to_f16(finite(value));
    }
}
