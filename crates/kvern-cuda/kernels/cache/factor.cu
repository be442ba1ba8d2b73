// The second half of the key metric: rotates the other side, damps it, and factors `M = G^T G`.
//
// The grid is `[pages x KV heads][diagonal blocks]`, with 16 x 16 threads.
#include <cache/metric.cuh>

struct Factor {
    PagesParameters keys;
    const float* half_rotated;  // from `moments.cu`
    float* factors;
    float damping;
    u32 padding;
};

constexpr u32 SIDE = BAND;
constexpr u32 OWN = METRIC_BLOCK / SIDE;
constexpr u32 PITCH = METRIC_BLOCK + 1;
constexpr u32 ROWS_AT_ONCE = 2;

KERNEL(factor, Factor) {
    start_next_kernel();
    wait_for_inputs();
    const Pages keys(p.keys, KEYS);
    const u32 stride = keys.stride, first = METRIC_BLOCK * blockIdx.y, size = min(METRIC_BLOCK, stride - first);
    const float* source = p.half_rotated + u64(blockIdx.x) * (stride + 1) * stride;
    float* matrix = (float*)shared_memory();  // [METRIC_BLOCK][PITCH]
    float* scratch = matrix + METRIC_BLOCK * PITCH + warp() * ROWS_AT_ONCE * stride;

    for (u32 line = threadIdx.x; 32 * line < size * stride; line += blockDim.x)
        prefetch_line(source + first * stride + 32 * line);
    float trace = 0.0f;
    for (u32 i = lane(); i < stride; i += WARP) trace += source[stride * stride + i];
    const float mean_diagonal = warp_sum(trace) / stride,
                normaliser = mean_diagonal > 1e-30f ? 1.0f / mean_diagonal : 0.0f;
    ROLLED for (u32 row = ROWS_AT_ONCE * uniform_warp(); row < size; row += ROWS_AT_ONCE * warps()) {
        UNROLL_2 for (u32 i = 4 * lane(); i < ROWS_AT_ONCE * stride; i += CHUNK) {
            store(scratch + i, load<float4>(source + (first + row) * stride + i));
        }
        keys.codec.rotation.apply(scratch, ROWS_AT_ONCE * stride, false);
        UNROLL for (u32 n = 0; n < ROWS_AT_ONCE; n++) {
            for (u32 j = lane(); j < size; j += WARP) {
                matrix[(row + n) * PITCH + j] =
                    scratch[n * stride + first + j] * normaliser + (j == row + n ? p.damping : 0.0f);
            }
        }
        __syncwarp();
    }
    __syncthreads();

    // Cholesky from the last row. A thread holds every 16th row and column of the lower triangle,
    // and a row goes back to shared memory as its turn comes.
    const u32 y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
    // Every pivot is at least the damping, apart from rounding.
    const auto pivot = [&](u32 row) { return fmaxf(matrix[row * PITCH + row], p.damping / 2.0f); };
    float own[OWN][OWN];
    UNROLL for (u32 a = 0; a < OWN; a++) {
        UNROLL for (u32 b = 0; b <= a; b++) own[a][b] =
            SIDE * a < size ? matrix[(SIDE * a + y) * PITCH + SIDE * b + x] : 0.0f;
    }
    UNROLL for (u32 band = OWN; band-- > 0;) {
        if (SIDE * band >= size) continue;
        ROLLED for (u32 in_band = SIDE; in_band-- > 0;) {
            float* last = matrix + (SIDE * band + in_band) * PITCH;
            if (y == in_band) {
                UNROLL for (u32 b = 0; b <= band; b++) last[SIDE * b + x] = own[band][b];
            }
            __syncthreads();
            const float inverse = __fdividef(1.0f, pivot(SIDE * band + in_band));
            float across[OWN];
            UNROLL for (u32 b = 0; b <= band; b++) across[b] = last[SIDE * b + x];
            UNROLL for (u32 a = 0; a <= band; a++) {
                const float share = last[SIDE * a + y] * inverse;
                UNROLL for (u32 b = 0; b <= a; b++) own[a][b] -= share * across[b];
            }
        }
    }

    float* factors = metric_block(p.factors, blockIdx.x, stride, blockIdx.y);
    ROLLED for (u32 band = 0; band < size; band += BAND) {
        const u32 row = band + x;
        const float diagonal = sqrtf(pivot(row)), inverse = 1.0f / diagonal;
        for (u32 column = y; column < band + BAND; column += SIDE) {
            const float entry = column < row ? matrix[row * PITCH + column] * inverse : column == row ? diagonal : 0.0f;
            factors[band_offset(band) + column * BAND + x] = entry;
        }
    }
}
