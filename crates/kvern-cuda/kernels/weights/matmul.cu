// Products for many tokens: see `matmul.cuh`. The grid is `[token tiles][row blocks][splits of the columns]`.
#include <weights/hidden_panels.cuh>

struct Matmul {
    Product product;
    const u8* panels;            // from `panels.cu`
    const float* scales;         // [tokens]
    const float* hidden_scales;  // [tokens], with `writes_panels`
    float4* partial_sums;        // [token tiles x row blocks][splits][TOKENS / 8][threads]
    u32* counters;               // [token tiles x row blocks]
};

// Leaves the sums of all splits in the last block to finish, and says whether this is it. They are
// added in a fixed order, so results repeat.
DEVICE bool join_splits(const Matmul& p, Sums<TOKENS>& sums) {
    const u32 output_tile = blockIdx.y * gridDim.x + blockIdx.x, split_size = TOKENS / 8 * blockDim.x;
    float4* parts = p.partial_sums + u64(output_tile) * gridDim.z * split_size + threadIdx.x;
    UNROLL for (u32 i = 0; i < TOKENS / 8; i++) parts[blockIdx.z * split_size + i * blockDim.x] =
        pack(sums.values + 4 * i);
    if (!is_last_block(p.counters + output_tile, gridDim.z)) return false;
    sums.clear();
    ROLLED for (u32 split = 0; split < gridDim.z; split++) {
        UNROLL for (u32 i = 0; i < TOKENS / 8; i++) {
            float part[4];
            unpack(__ldcg(parts + split * split_size + i * blockDim.x), part);
            UNROLL for (u32 j = 0; j < 4; j++) sums.values[4 * i + j] += part[j];
        }
    }
    return true;
}

KERNEL(matmul, Matmul) {
    // A block's warps may take different matrices, but of one format.
    const u32 first_worker = blockIdx.y * warps(), worker = first_worker + uniform_warp();
    const Target& target = p.product.target_of(worker);
    const u32 row_tile = CONSTANT(writes_panels) ? hidden_row_tile(worker) : worker - target.first_worker;
    const u32 column_tiles = divide_up(p.product.cols, TILE_COLUMNS);
    const u32 first = column_tiles * blockIdx.z / gridDim.z, end = column_tiles * (blockIdx.z + 1) / gridDim.z;
    // A warp beyond the last row tile must still take part, so it repeats that one.
    const u32 first_tile = min(row_tile, target.row_tiles - 1) * column_tiles + first;
    const u8* panels = p.panels + u64(blockIdx.x * column_tiles + first) * SLABS * SLAB_BYTES;
    const u32 first_token = blockIdx.x * TOKENS;
    float* scales = (float*)(shared_memory() + CONSTANT(scales_offset));
    float* hidden_factors = scales + TOKENS;
    const auto fetch_scales = [&] {
        const u32 token = min(first_token + threadIdx.x, p.product.tokens - 1);
        if (threadIdx.x < TOKENS) {
            scales[threadIdx.x] = p.scales[token];
            if (CONSTANT(writes_panels)) hidden_factors[threadIdx.x] = 1.0f / p.hidden_scales[token];
        }
        __syncthreads();
    };
    Sums<TOKENS> sums;
    const auto multiply_as = [&](const WeightFormat& format, const u8* grid) {
        multiply(format, grid, target.tiles + u64(first_tile) * format.tile_bytes, panels, end - first, sums,
                 fetch_scales);
    };
    if (CONSTANT(has_second_format) && p.product.target_of(first_worker).is_second_format)
        multiply_as(WEIGHT_FORMAT(second), p.product.grids.second);
    else multiply_as(WEIGHT_FORMAT(first), p.product.grids.first);
    start_next_kernel();
    if (gridDim.z > 1 && !join_splits(p, sums)) return;

    if (CONSTANT(writes_panels)) {
        uint4* planes = (uint4*)target.values + u64(first_token) * target.row_tiles;
        return write_hidden_planes(planes, worker, target.row_tiles, [&](u32 i) {
            const float scale = scales[own_token(i)];
            return hidden_factors[own_token(i)] *
                   join_gate(CONSTANT(gating), 0.0f, scale * own_sum(sums, i, 0), scale * own_sum(sums, i, 1));
        });
    }

    const Output output = target.output;
    float* values = target.values + u64(first_token) * output.rows;
    const auto finish = [&](bool is_whole) {
        UNROLL for (u32 i = 0; i < OWN_TOKENS; i++) {
            if (!is_whole && first_token + own_token(i) >= p.product.tokens) continue;
            const float scale = scales[own_token(i)];
            output.finish(values + own_token(i) * output.rows, row_tile, quad(), scale * own_sum(sums, i, 0),
                          scale * own_sum(sums, i, 1), is_whole);
        }
    };
    // With no token or row to leave out there are no branches, so that the tokens' arithmetic overlaps.
    if (output.is_inside(row_tile) && first_token + TOKENS <= p.product.tokens) finish(true);
    else finish(false);
}
