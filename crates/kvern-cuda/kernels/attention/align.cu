// Rotates a prefill's queries, sinks and open rows: see `prefill_inputs.cuh`.
//
// The grid is `[groups of rows][query heads, then KV heads of keys and of values][listed segments]`,
// and a warp takes two rows.
#include <attention/prefill_inputs.cuh>

struct Align {
    Cache cache;
    PrefillInputs inputs;
    const float* queries;  // [tokens][heads][head_size]
    float scale;           // to scores in bits
    u32 padding;
};

constexpr u32 ROWS = 2;

KERNEL(align, Align) {
    start_next_kernel();
    const Cache& cache = p.cache;
    const Segment segment = cache.segments[p.inputs.segments[blockIdx.z]];
    const bool is_query = blockIdx.y < cache.heads();
    const u32 side = !is_query && blockIdx.y - cache.heads() >= cache.kv_heads() ? VALUES : KEYS;
    const Pages pages = cache.pages(side);
    const u32 first_row = ROWS * (blockIdx.x * warps() + uniform_warp()), width = pages.width();
    const u32 head = is_query ? blockIdx.y : blockIdx.y - cache.heads() - side * cache.kv_heads();
    const u32 row_count = is_query ? segment.len : pages.codec.coding.family == SEALED ? SINK_TOKENS + PAGE_TOKENS : 0;
    float* scratch = (float*)shared_memory() + warp() * ROWS * max(width, cache.pages(1 - side).width());
    pages.codec.rotation.prefetch(false);
    if (pages.codec.rotation.staged_offset) pages.codec.rotation.wait_for_matrix(), __syncthreads();
    wait_for_inputs();
    if (first_row >= row_count) return;

    UNROLL for (u32 n = 0; n < ROWS; n++) {
        const u32 row = min(first_row + n, row_count - 1);
        if (is_query) {
            const float* query =
                p.queries + (u64(segment.first_token + row) * cache.heads() + head) * cache.head_size();
            load_query(cache, query, cache.kv_head_of(head), scratch + n * width);
            continue;
        }
        const u16* source = (const u16*)((row < SINK_TOKENS ? cache.sinks_slot(segment) : cache.open_slot(segment)) +
                                         pages.sink_row(head, row));
        const u16* centre = centre_key(cache, segment, head);
        const bool is_held = row < SINK_TOKENS + segment.position % PAGE_TOKENS + segment.len;
        UNROLL_4 for (u32 i = lane(); i < width; i += WARP) {
            scratch[n * width + i] = is_held ? from_f16(source[i]) - (side == KEYS ? from_f16(centre[i]) : 0.0f) : 0.0f;
        }
    }
    pages.codec.rotation.apply(scratch, ROWS * width, false);

    const bool is_paired = side == KEYS && pages.codec.coding.family != DENSE;
    const float scale = is_query ? p.scale : 1.0f;
    ROLLED for (u32 octet = lane(); octet < ROWS * width / 8; octet += WARP) {
        const u32 row = first_row + (8 * octet >= width);
        if (row >= row_count) break;
        u16* target = is_query
                          ? p.inputs.queries + (u64(segment.first_token + row) * cache.heads() + head) * width
                          : (u16*)(p.inputs.slots + u64(blockIdx.z) * cache.slot_bytes() + pages.sink_row(head, row));
        float values[8];
        unpack(load<float4>(scratch + 8 * octet), values), unpack(load<float4>(scratch + 8 * octet + 4), values + 4);
        u32 pairs[4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            pairs[i] = is_paired ? f16_pair(scale * values[i], scale * values[i + 4])
                                 : f16_pair(scale * values[2 * i], scale * values[2 * i + 1]);
        }
        store(target + 8 * octet - (row - first_row) * width, pack(pairs));
    }
}
