// The pages that one launch of the sealing kernels takes: those of some segments, in some layers
// whose caches are alike.
#pragma once
#include <cache/pages.cuh>

struct LayerMemory {
    u8* pages[2];  // by side
    u8* slots;
};

// Page `index` is that of segment `index % segment_count` in layer `index / segment_count`.
struct FullPages {
    const u32* segments;  // their indices in the batch
    u32 segment_count, padding;
    LayerMemory layers[MAX_SEALED_LAYERS];

    DEVICE const LayerMemory& layer(u32 index) const { return layers[index / segment_count]; }
    DEVICE Segment segment(const Cache& cache, u32 index) const {
        return cache.segments[segments[index % segment_count]];
    }

    // The slot that has its f16 rows and its queries.
    DEVICE const u8* slot(const Cache& cache, u32 index) const {
        const Segment own = segment(cache, index);
        return own.spare == NONE ? layer(index).slots + u64(own.slot) * cache.slot_bytes() : cache.open_slot(own);
    }

    DEVICE u8* page(const Cache& cache, u32 side, u32 index) const {
        const Segment own = segment(cache, index);
        return layer(index).pages[side] + u64(cache.page_table(own)[own.page_index()]) * cache.pages(side).page_bytes;
    }
};
