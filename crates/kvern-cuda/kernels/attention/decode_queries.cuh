// How a block of the decode kernel turns its queries into the tensor cores' operands.
#pragma once
#include <attention/decode_shared.cuh>

// A warp's next two queries, on their way from memory. `row_of` finds one of the block's `count`.
struct QueryRows {
    QueryRow first, second;

    template <class RowOf> DEVICE void fetch(RowOf row_of, u32 query, u32 count) {
        if (query < count) first.fetch(row_of(query));
        if (query + warps() < count) second.fetch(row_of(query + warps()));
    }

    template <class RowOf> DEVICE void advance(RowOf row_of, u32 query, u32 count) {
        first = second;
        if (query + 2 * warps() < count) second.fetch(row_of(query + 2 * warps()));
    }
};

// The block prepares its queries, a warp for each.
template <class RowOf>
DEVICE void prepare_queries(const Cache& cache, RowOf row_of, u32 count, u32 kv_head, u32 own_warp,
                            const Shared& shared, QueryRows rows) {
    const Pages keys = cache.pages(KEYS);
    const u32 family = keys.codec.coding.family;
    float* window = shared.scratch;
    ROLLED for (u32 query = own_warp; query < SETS * QUERIES; query += warps()) {
        const u32 start = Queries::start(query / QUERIES);
        const bool exists = query < count;
        if (exists) rows.first.place(cache, kv_head, window);
        rows.advance(row_of, query, count);
        __syncwarp();
        if (family != BLOCKS) store_query(window, query % QUERIES, shared.queries.plain + start, false, exists);
        if (family != DENSE && exists) keys.codec.rotation.apply(window, keys.width(), false);
        if (family != DENSE) store_query(window, query % QUERIES, shared.queries.rotated + start, true, exists);
        __syncwarp();
    }
}

// The same for keys with a dense rotation, where eight warps have fetched its slices.
template <class RowOf>
DEVICE void prepare_queries(const Cache& cache, RowOf row_of, u32 count, u32 kv_head, u32 own_warp,
                            const Shared& shared, const RotationSlice& slice) {
    const u32 width = cache.pages(KEYS).width();
    ROLLED for (u32 set = 0; set < SETS; set++) {
        const u32 first = set * QUERIES, in_set = min(QUERIES, count - min(count, first));
        float *windows = shared.windows, *rotated = windows + in_set * width;
        if (set > 0) __syncthreads();
        if (own_warp < in_set) load_query(cache, row_of(first + own_warp), kv_head, windows + own_warp * width);
        __syncthreads();
        if (own_warp < RotationSlice::WARPS) slice.apply(windows, rotated, in_set * width);
        __syncthreads();
        if (own_warp >= QUERIES) continue;
        store_query(rotated + own_warp * width, own_warp, shared.queries.rotated + Queries::start(set), true,
                    own_warp < in_set);
    }
}
