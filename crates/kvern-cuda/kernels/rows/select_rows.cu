// Gathers rows. The grid is `[outputs][groups of columns]`.
#include <common.cuh>

struct SelectRows {
    const float* input;
    const u32* indices;
    float* output;
    u32 width, padding;
};

KERNEL(select_rows, SelectRows) {
    start_next_kernel();
    const u32 row = p.indices[blockIdx.x];
    wait_for_inputs();
    for (u32 column = blockIdx.y * blockDim.x + threadIdx.x; column < p.width; column += gridDim.y * blockDim.x) {
        p.output[u64(blockIdx.x) * p.width + column] = p.input[u64(row) * p.width + column];
    }
}
