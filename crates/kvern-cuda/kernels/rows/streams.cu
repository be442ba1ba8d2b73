// Gates between several residual streams and one row, as `StreamAction` defines them. The grid is
// `[rows][groups of columns]`, or for `SPREAD_ROW` `[rows][streams]`.
#include <activation.cuh>

struct Streams {
    float* streams;      // [rows][count][width]
    const float* gates;  // the same, or for `ADD_ROW` [rows][count]
    float* row;          // [rows][width]
    u32 count, width;
};

// A block takes one stream of one token.
DEVICE void spread(const Streams& p) {
    const u64 start = (u64(blockIdx.x) * p.count + blockIdx.y) * p.width;
    float product = 0.0f;
    for (u32 i = threadIdx.x; i < p.width; i += blockDim.x) product += p.streams[start + i] * p.gates[start + i];
    product = block_sum(product, (float*)shared_memory());
    const float root = sqrtf(fmaxf(fabsf(product) * rsqrtf(p.width), LEAST_MATCH));
    const float weight = sigmoid(product > 0.0f ? root : product < 0.0f ? -root : 0.0f);
    for (u32 i = threadIdx.x; i < p.width; i += blockDim.x) {
        p.streams[start + i] = weight * p.row[u64(blockIdx.x) * p.width + i];
    }
}

KERNEL(streams, Streams) {
    start_next_kernel();
    wait_for_inputs();
    if (CONSTANT(action) == SPREAD_ROW) return spread(p);
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= p.width) return;
    float* own = p.row + u64(blockIdx.x) * p.width + column;
    float value = CONSTANT(action) == READ_STREAMS ? 0.0f : *own;
    UNROLL_4 for (u32 index = 0; index < p.count; index++) {
        const u64 stream = u64(blockIdx.x) * p.count + index, at = stream * p.width + column;
        if (CONSTANT(action) == READ_STREAMS) value += sigmoid(p.gates[at]) * p.streams[at];
        else p.streams[at] += 2.0f * sigmoid(p.gates[stream]) * value;
    }
    if (CONSTANT(action) == READ_STREAMS) *own = value;
}
