// Products for many tokens. It is compiled for several sizes of `TOKENS`.
//
// The grid is `[token tiles][row blocks][splits of the columns]`. A warp unpacks its own row tile
// from memory straight into registers, a slab at a time. The block shares that slab's activations,
// which are copied ahead into a ring.
#include <panel.cuh>
#include <weights/product.cuh>

struct Matmul {
    Product product;
    const u8* panels;      // from `panels.cu`
    const float* scales;   // [tokens]
    float4* partial_sums;  // [token tiles x row blocks][splits][TOKENS / 8][threads]
    u32* counters;         // [token tiles x row blocks]
};

constexpr u32 SLAB_BYTES = 2 * STEPS * PLANE_BYTES<TOKENS>;
constexpr u32 AHEAD = 2;

// The block's activations in shared memory, a slab in each place.
struct Ring {
    const u8* panels;
    u32 count;  // of slabs

#if HOPPER
    // Warps wait only for signals, and so drift apart: some unpack while others multiply.
    static constexpr u32 PLACES = 8, COPIED_AHEAD = 4;

    static DEVICE u64* full(u32 slab) { return (u64*)(shared_memory() + PLACES * SLAB_BYTES) + slab % PLACES; }
    static DEVICE u64* empty(u32 slab) { return full(slab) + PLACES; }

    DEVICE void start_copy(u32 slab) const {
        if (threadIdx.x != 0 || slab >= count) return;
        if (slab >= PLACES) wait_for_signal(empty(slab), slab / PLACES - 1);
        start_bulk_copy(place(slab), panels + u64(slab) * SLAB_BYTES, SLAB_BYTES, full(slab));
    }

    DEVICE void prepare() const {
        if (threadIdx.x < PLACES) prepare_signal(full(threadIdx.x), 1), prepare_signal(empty(threadIdx.x), warps());
        __syncthreads();
    }

    // A warp has finished with the slab two before this one.
    DEVICE void wait(u32 slab) const {
        if (slab >= 2 && lane() == 0) raise_signal(empty(slab - 2));
        start_copy(slab + COPIED_AHEAD);
        wait_for_signal(full(slab), slab / PLACES);
        __syncwarp();
    }
#else
    static constexpr u32 PLACES = 3, COPIED_AHEAD = 2;

    DEVICE void start_copy(u32 slab) const {
        for (u32 offset = 16 * threadIdx.x; offset < SLAB_BYTES && slab < count; offset += 16 * blockDim.x) {
            start_copy_16(place(slab) + offset, panels + u64(slab) * SLAB_BYTES + offset);
        }
        end_copy_group();
    }

    DEVICE void prepare() const {}

    DEVICE void wait(u32 slab) const {
        wait_for_copies<COPIED_AHEAD - 1>();
        __syncthreads();
        start_copy(slab + COPIED_AHEAD);
    }
#endif

    static DEVICE u8* place(u32 slab) { return shared_memory() + slab % PLACES * SLAB_BYTES; }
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

DEVICE void multiply(const Matmul& p, const Target& target, u32 row_tile, const WeightFormat& format,
                     Sums<TOKENS>& sums) {
    const u32 column_tiles = divide_up(p.product.cols, TILE_COLUMNS);
    const u32 first = column_tiles * blockIdx.z / gridDim.z, end = column_tiles * (blockIdx.z + 1) / gridDim.z;
    // A warp beyond the last row tile must still take part, so it repeats that one.
    const u8* tile = target.tiles + u64(min(row_tile, target.row_tiles - 1) * column_tiles + first) * format.tile_bytes;
    const Ring ring = {p.panels + u64(blockIdx.x * column_tiles + first) * SLABS * SLAB_BYTES, SLABS * (end - first)};

    Slab slabs[AHEAD];
    TileScales scales;
    scales.fetch(format, tile);
    UNROLL for (u32 slab = 0; slab < AHEAD; slab++) slabs[slab].fetch(format, tile, slab);
    ring.prepare();
    wait_for_inputs();
    ROLLED for (u32 slab = 0; slab < Ring::COPIED_AHEAD; slab++) ring.start_copy(slab);
    sums.clear();

    uint4 weights[2][STEPS];
    ROLLED for (u32 column_tile = first; column_tile < end; column_tile++) {
        const bool has_next = column_tile + 1 < end;
        const u8* next_tile = has_next ? tile + format.tile_bytes : tile;
        if (column_tile + 2 < end && lane() == 0) prefetch_range(next_tile + format.tile_bytes, format.tile_bytes);
        UNROLL for (u32 slab = 0; slab < SLABS; slab++) {
            // A small block has the registers to let the last slab's products run meanwhile.
            if (CONSTANT(overlaps_slabs)) sums.template wait<1>();
            else sums.template wait<0>();
            const SlabScales slab_scales = scales.of_slab(format, slab);
            if (slab + 1 == SLABS) scales.fetch(format, next_tile);
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                weights[slab % 2][step] = step_weights(format, slabs[slab % AHEAD], slab_scales, step);
            }
            slabs[slab % AHEAD].fetch(format, slab + AHEAD < SLABS ? tile : next_tile, (slab + AHEAD) % SLABS);

            const u32 index = SLABS * (column_tile - first) + slab;
            ring.wait(index);
            sums.begin(weights[slab % 2]);
            UNROLL for (u32 step = 0; step < STEPS; step++) {
                sums.multiply(weights[slab % 2][step], ring.place(index), step);
            }
            sums.end();
        }
        tile = next_tile;
    }
    sums.wait();
}

KERNEL(matmul, Matmul) {
    const Target& target = p.product.target_of(blockIdx.y);
    const u32 row_tile = (blockIdx.y - target.first_block) * warps() + warp();
    Sums<TOKENS> sums;
    if (CONSTANT(has_second_format) && target.is_second_format)
        multiply(p, target, row_tile, WEIGHT_FORMAT(second), sums);
    else multiply(p, target, row_tile, WEIGHT_FORMAT(first), sums);
    start_next_kernel();
    if (gridDim.z > 1 && !join_splits(p, sums)) return;

    // Pair `i` of the sums is one token's, for rows `g` and `g + 8`.
    const auto token_of = [](u32 i) { return blockIdx.x * TOKENS + i / 2 * 8 + 2 * in_quad() + i % 2; };
    UNROLL for (u32 i = 0; i < TOKENS / 4; i++) {
        const float scale = p.scales[min(token_of(i), p.product.tokens - 1)];
        sums.values[i / 2 * 4 + i % 2] *= scale, sums.values[i / 2 * 4 + i % 2 + 2] *= scale;
    }
    UNROLL for (u32 i = 0; i < TOKENS / 4; i++) {
        const float* values = sums.values + i / 2 * 4 + i % 2;
        if (token_of(i) < p.product.tokens)
            p.product.finish(target, row_tile, quad(), token_of(i), values[0], values[2]);
    }
}
