// Adds each token's results to the stream, in the order of its slots and under their weights, or puts
// their sum in its place. The grid is `[tokens][groups of columns]`.
#include <experts/router.cuh>

struct Combine {
    const float* weights;  // [tokens][slots]
    const float* routed;   // [pairs][width]
    const float* shared;   // [tokens][width]
    float* stream;         // [tokens][width]
};

// A thread takes `COUNT` neighbouring columns.
template <u32 COUNT> DEVICE void add_results(const Combine& p) {
    struct alignas(4 * COUNT) Run {
        float values[COUNT];
    };
    const u32 token = blockIdx.x, width = CONSTANT(width), column = COUNT * (blockIdx.y * blockDim.x + threadIdx.x);
    if (column >= width) return;
    float* stream = p.stream + u64(token) * width + column;
    Run sums = CONSTANT(accumulates) ? load<Run>(stream) : Run{};
    UNROLL_4 for (u32 slot = 0; slot < slots(); slot++) {
        const float* row =
            slot < used() ? p.routed + u64(token * used() + slot) * width : p.shared + u64(token) * width;
        const Run run = load<Run>(row + column);
        const float weight = p.weights[token * slots() + slot];
        UNROLL for (u32 i = 0; i < COUNT; i++) sums.values[i] += weight * run.values[i];
    }
    store(stream, sums);
}

KERNEL(combine, Combine) {
    start_next_kernel();
    wait_for_inputs();
    if (CONSTANT(width) % 4 == 0) add_results<4>(p);
    else add_results<1>(p);
}
