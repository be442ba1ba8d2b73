// The rotations of `kvern-formats`, applied by one warp to values in shared memory.
#pragma once
#include <common.cuh>

// A warp takes this many values at a time, four in each lane.
constexpr u32 CHUNK = 4 * WARP;

struct Rotation {
    u32 block;  // 1 where nothing moves
    bool is_dense;
    // For TurboQuant's dense rotation, `[2][128][128]`: its transpose, and then itself.
    const float* dense;
    // Where the kernel keeps one of those in shared memory, or 0. A lone token would otherwise wait
    // for the L2 cache many times over.
    u32 staged_offset;
    const u32* negated;  // for a Hadamard rotation, a bit for each value of a block
    float normaliser;

    DEVICE void apply_signs(u32 column, float (&values)[4]) const {
        const u32 index = column & (block - 1), bits = negated[index / 32] >> index % 32;
        UNROLL for (u32 i = 0; i < 4; i++) values[i] = __uint_as_float(__float_as_uint(values[i]) ^ bits >> i << 31);
    }

    // `count` is whole blocks. A lane touches only the columns from `4 * lane` of each chunk.
    DEVICE void hadamard(float* row, u32 count, bool is_inverse) const {
        ROLLED for (u32 start = 0; start < count; start += CHUNK) {
            const u32 column = start + 4 * lane();
            float v[4];
            unpack(column < count ? load<float4>(row + column) : float4{}, v);
            if (!is_inverse) apply_signs(column, v);
            const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
            v[0] = a + c, v[1] = b + d, v[2] = a - c, v[3] = b - d;
            UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
                if (distance > 4 && 4 * distance >= block) break;
                const float sign = lane() & distance ? -1.0f : 1.0f;
                UNROLL for (float& value : v) value = from_lane_xor(value, distance) + sign * value;
            }
            UNROLL for (float& value : v) value *= normaliser;
            if (is_inverse && block <= CHUNK) apply_signs(column, v);
            if (column < count) store(row + column, pack(v));
        }
        ROLLED for (u32 distance = CHUNK; distance < block; distance *= 2) {
            ROLLED for (u32 column = 4 * lane(); column < count; column += CHUNK) {
                if (column & distance) continue;
                float a[4], b[4];
                unpack(load<float4>(row + column), a), unpack(load<float4>(row + column + distance), b);
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const float sum = a[i] + b[i];
                    b[i] = a[i] - b[i], a[i] = sum;
                }
                if (is_inverse && 2 * distance == block) apply_signs(column, a), apply_signs(column + distance, b);
                store(row + column, pack(a)), store(row + column + distance, pack(b));
            }
        }
    }

    // `CHUNKS` chunks share a pass over the matrix.
    template <u32 CHUNKS> DEVICE void multiply(float* chunks, bool is_inverse) const {
        const float4* in_memory = (const float4*)(dense + is_inverse * CHUNK * CHUNK) + lane();
        const float4* staged = (const float4*)(shared_memory() + staged_offset) + lane();
        float sums[CHUNKS][4] = {};
        UNROLL_4 for (u32 j = 0; j < CHUNK; j += 4) {
            float inputs[CHUNKS][4], entries[4];
            UNROLL for (u32 n = 0; n < CHUNKS; n++) unpack(load<float4>(chunks + n * CHUNK + j), inputs[n]);
            UNROLL for (u32 k = 0; k < 4; k++) {
                unpack(staged_offset ? staged[(j + k) * WARP] : __ldg(in_memory + (j + k) * WARP), entries);
                UNROLL for (u32 i = 0; i < 4 * CHUNKS; i++) sums[i / 4][i % 4] += entries[i % 4] * inputs[i / 4][k];
            }
        }
        __syncwarp();
        UNROLL for (u32 n = 0; n < CHUNKS; n++) store(chunks + n * CHUNK + 4 * lane(), pack(sums[n]));
    }

    DEVICE void multiply(float* row, u32 count, bool is_inverse) const {
        ROLLED for (u32 start = 0; start + 4 * CHUNK <= count; start += 4 * CHUNK) multiply<4>(row + start, is_inverse);
        if (count & 2 * CHUNK) multiply<2>(row + count / (4 * CHUNK) * 4 * CHUNK, is_inverse);
        if (count & CHUNK) multiply<1>(row + count - CHUNK, is_inverse);
    }

    // `row <- R row`, or its inverse. Any lane may have written the row, and any may read it after.
    DEVICE void apply(float* row, u32 count, bool is_inverse) const {
        __syncwarp();
        if (is_dense) multiply(row, count, is_inverse);
        else if (block > 1) hadamard(row, count, is_inverse);
        __syncwarp();
    }

    // The whole block starts to fetch a dense matrix. Where it is staged, `wait_for_matrix` and a
    // barrier must come before `apply`, which then works in this direction only.
    DEVICE void prefetch(bool is_inverse) const {
        if (!is_dense) return;
        const float* matrix = dense + is_inverse * CHUNK * CHUNK;
        if (staged_offset) {
            UNROLL_4 for (u32 i = 4 * threadIdx.x; i < CHUNK * CHUNK; i += 4 * blockDim.x)
                start_copy_16(shared_memory() + staged_offset + 4 * i, matrix + i);
            end_copy_group();
        } else {
            ROLLED for (u32 i = 32 * threadIdx.x; i < CHUNK * CHUNK; i += 32 * blockDim.x) prefetch_line(matrix + i);
        }
    }

    DEVICE void wait_for_matrix() const {
        if (is_dense && staged_offset) wait_for_copies<0>();
    }
};

// A dense rotation that eight warps apply together, which is the quickest way for a few chunks. A warp
// makes 16 columns of each, from a slice of the matrix that it fetches before the chunks are known.
struct RotationSlice {
    static constexpr u32 WARPS = 8;
    float entries[16][4];  // four rows of every 32, by four columns

    static DEVICE u32 column() { return 16 * warp() + 4 * in_quad(); }

    DEVICE void fetch(const Rotation& rotation) {
        UNROLL for (u32 n = 0; n < 16; n++) {
            const uint4 words = stream_16(rotation.dense + (32 * (n / 4) + 4 * quad() + n % 4) * CHUNK + column());
            unpack(float4{__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
                          __uint_as_float(words.w)},
                   entries[n]);
        }
    }

    // Barriers must come before and after. `count` is whole chunks.
    DEVICE void apply(const float* from, float* to, u32 count) const {
        UNROLL_4 for (u32 start = 0; start < count; start += CHUNK) {
            float sums[4] = {}, inputs[4];
            UNROLL for (u32 n = 0; n < 16; n++) {
                if (n % 4 == 0) unpack(load<float4>(from + start + 8 * n + 4 * quad()), inputs);
                UNROLL for (u32 i = 0; i < 4; i++) sums[i] += entries[n][i] * inputs[n % 4];
            }
            const float sum = warp_sum<16>(gather_sums<4, 4>(sums));
            if (lane() < 16) to[start + column() + quad()] = sum;
        }
    }
};
