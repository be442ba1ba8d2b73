// Norms and RoPE in place, and keys and values into their page or slot.
//
// The grid is `[tokens][keys, values, then groups of query heads]`, and a warp takes a head. A step with
// tokens enough to fill the card has a grid of `[tokens]`, and a block does all three parts.
#include <cache/pages.cuh>
#include <cache/prefetch.cuh>

struct Append {
    Cache cache;
    float* rows[3];             // keys, values and queries, each [tokens][heads][head_size]
    const float* raw_values;    // where the values are read from, if they have a norm
    const float* norms[3];      // [head_size], or null
    const double* frequencies;  // [pairs]: whole turns for each position
    float epsilons[3];
    // Attention reads a whole page's rows from its spare slot. Where another device has done the
    // rest, this kernel only fills that.
    u32 fills_spares_only;
};

constexpr u32 QUERIES = 2;

DEVICE bool takes_whole_token() { return gridDim.y == 1; }

// Encodes one token's row of all heads, in place in shared memory. A warp takes whole blocks and
// whole Hadamard rotations. A dense one has been applied.
DEVICE void store_blocks(const Pages& pages, u32 side, float* values, u8* page, u32 row) {
    const Codec& codec = pages.codec;
    const u32 span = max(CHUNK, max(codec.block_values, codec.rotation.block));
    ROLLED for (u32 start = uniform_warp() * span; start < pages.columns; start += warps() * span) {
        const u32 count = pages.columns % span == 0 ? span : min(span, pages.columns - start);
        float* scratch = values + start;
        if (!codec.rotation.is_dense) codec.rotation.apply(scratch, count, false);
        ROLLED for (u32 first = 0; first < count; first += codec.block_values) {
            const BlockScale scale = codec.quantize(scratch + first);
            UNROLL_8 for (u32 i = 0; i < codec.block_values; i += STRIP) {
                write_strip(page, side, codec.coding.bits, row, start + first + i,
                            __float_as_uint(scratch[first + i + lane()]));
            }
            if (lane() != 0) continue;
            const u32 index = codec.block_of(start + first) * PAGE_TOKENS + row;
            store(page + pages.scales_offset + 2 * index, scale.d);
            if (codec.rule == POLAR) page[pages.residuals_offset + index] = scale.residual;
        }
    }
}

template <u32 PART> DEVICE void append_part(const Append& p) {
    const Cache& cache = p.cache;
    const u32 token = blockIdx.x, side = PART == VALUES ? VALUES : KEYS;
    const Pages pages = cache.pages(side);
    const Coding coding = pages.codec.coding;
    const Segment segment = cache.segments[cache.token_segments[token]];
    const u32 position = segment.position + token - segment.first_token, row = position % PAGE_TOKENS;
    const u32 size = cache.head_size(), pairs = CONSTANT(pairs) * (PART != VALUES);
    const float* norm = p.norms[PART];
    const bool has_norm = PART == VALUES ? CONSTANT(has_value_norm) : CONSTANT(has_norms);
    const bool has_adjacent_pairs = CONSTANT(has_adjacent_pairs);
    u8* page = cache.own_page(side, segment);

    float2* turns = (float2*)shared_memory();  // [pairs]: cosine and sine
    float* scratch = (float*)(turns + MAX_HEAD_SIZE / 2) + warp() * MAX_HEAD_SIZE;
    // Blocks of codes span heads, so these meet here: `[columns]`, and as many more for a dense rotation.
    float* whole_row = (float*)(turns + MAX_HEAD_SIZE / 2) + warps() * MAX_HEAD_SIZE;
    const bool has_blocks = PART != QUERIES && coding.family == BLOCKS;
    ROLLED for (u32 i = cache.kv_heads() * size + threadIdx.x; i < pages.columns && has_blocks; i += blockDim.x)
        whole_row[i] = 0.0f;
    const bool has_turns = PART == QUERIES && takes_whole_token();  // from the keys
    ROLLED for (u32 pair = threadIdx.x; pair < pairs && !has_turns; pair += blockDim.x) {
        const double angle = position * p.frequencies[pair];
        sincospif(2.0 * (angle - rint(angle)), &turns[pair].y, &turns[pair].x);
    }
    if (has_norm && 32 * threadIdx.x < size) prefetch_line(norm + 32 * threadIdx.x);
    RotationSlice slice;
    if (has_blocks && pages.codec.rotation.is_dense) slice.fetch(pages.codec.rotation);
    __syncthreads();
    wait_for_inputs();
    if (p.fills_spares_only && (segment.spare == NONE || coding.family != SEALED)) return;

    const u32 heads = PART == QUERIES ? cache.heads() : cache.kv_heads();
    const u32 first_head = takes_whole_token() ? 0 : (blockIdx.y - PART) * warps();
    const u32 end_head = PART == QUERIES && !takes_whole_token() ? min(first_head + warps(), heads) : heads;
    float* token_row = p.rows[PART] + u64(token) * heads * size;
    ROLLED for (u32 head = first_head + uniform_warp(); head < end_head; head += warps()) {
        float* values = token_row + head * size;
        const float* given = PART == VALUES && has_norm ? p.raw_values + (u64(token) * heads + head) * size : values;
        float squares = 0.0f;
        // These loops have a fixed count, so that the driver's compiler leaves straight code for any size.
        UNROLL for (u32 first = 0; first < MAX_HEAD_SIZE; first += WARP) {
            const u32 i = first + lane();
            if (!is_among(first, size)) continue;
            squares += given[i] * given[i];
            scratch[i] = has_norm ? given[i] * norm[i] : given[i];
        }
        const float scale = has_norm ? 1.0f / sqrtf(warp_sum(squares) / size + p.epsilons[PART]) : 1.0f;
        __syncwarp();

        u8 *stored = nullptr, *sink = nullptr;
        if (PART == QUERIES) {
            const bool is_kept = coding.family == SEALED && cache.in_group(head) == cache.in_group(position);
            if (is_kept) stored = cache.open_slot(segment) + cache.kept_query(cache.kv_head_of(head), row);
        } else if (coding.family == SEALED) {
            stored = cache.open_slot(segment) + pages.open_row(head, row);
            if (position < SINK_TOKENS && !p.fills_spares_only)
                sink = cache.sinks_slot(segment) + pages.sink_row(head, row);
        } else if (coding.family == DENSE) {
            stored = page + (head * PAGE_TOKENS + row) * pages.stride * (coding.bits / 8);
        }
        const Coding stored_coding = coding.family == DENSE ? coding : Coding{DENSE, 16, false};
        UNROLL for (u32 first = 0; first < MAX_HEAD_SIZE; first += WARP) {
            const u32 i = first + lane();
            if (!is_among(first, pages.stride)) continue;
            float value = is_among(first, size) ? scratch[i] * scale : 0.0f;
            if (is_among(first, 2 * pairs)) {
                const u32 pair = is_among(first, pairs) ? i : i - pairs;
                const float a = scratch[has_adjacent_pairs ? 2 * pair : pair] * scale;
                const float b = scratch[has_adjacent_pairs ? 2 * pair + 1 : pair + pairs] * scale;
                const float2 turn = turns[pair];
                value = is_among(first, pairs) ? a * turn.x - b * turn.y : a * turn.y + b * turn.x;
            }
            if (is_among(first, size) && (pairs || has_norm)) values[i] = value;
            if (has_blocks) whole_row[head * size + i] = finite(value);
            if (stored) store_dense(stored_coding, stored, i, value);
            if (sink) store_dense(stored_coding, sink, i, value);
        }
        __syncwarp();
    }
    if (!has_blocks) return;
    __syncthreads();
    if (pages.codec.rotation.is_dense) {
        slice.apply(whole_row, whole_row + pages.columns, pages.columns);
        whole_row += pages.columns;
        __syncthreads();
    }
    store_blocks(pages, side, whole_row, page, row);
    if (takes_whole_token()) __syncthreads();
}

KERNEL(append, Append) {
    start_next_kernel();
    if (takes_whole_token()) {
        const u32 kv_width = Cache::kv_heads() * Cache::head_size(), width = Cache::heads() * Cache::head_size();
        const float* values = CONSTANT(has_value_norm) ? p.raw_values : p.rows[VALUES];
        prefetch_together(p.rows[KEYS] + u64(blockIdx.x) * kv_width, 4 * kv_width);
        prefetch_together(values + u64(blockIdx.x) * kv_width, 4 * kv_width);
        prefetch_together(p.rows[QUERIES] + u64(blockIdx.x) * width, 4 * width);
    }
    if (takes_whole_token() || blockIdx.y == KEYS) append_part<KEYS>(p);
    if (takes_whole_token() || blockIdx.y == VALUES) append_part<VALUES>(p);
    if (takes_whole_token() || blockIdx.y >= QUERIES) append_part<QUERIES>(p);
}
