// `output = activation(input) * scale * factor + addend`. The grid is `[rows][groups of columns]`.
#include <activation.cuh>

struct Elementwise {
    const float* input;
    const float *factor, *addend;  // each may be null
    float* output;
    u32 input_width, width;
    u32 offset, run, step, repeats;  // as in `Columns`
    u32 activation;
    float scale;
};

KERNEL(elementwise, Elementwise) {
    start_next_kernel();
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    const u32 source = p.offset + column / p.run / p.repeats * p.step + column % p.run;
    wait_for_inputs();
    if (column >= p.width) return;
    const u64 index = u64(blockIdx.x) * p.width + column;
    const float input = p.input[u64(blockIdx.x) * p.input_width + source];
    const float factor = p.factor ? p.factor[index] : 1.0f, addend = p.addend ? p.addend[index] : 0.0f;
    p.output[index] = activate(p.activation, input) * p.scale * factor + addend;
}
