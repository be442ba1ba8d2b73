// RMS normalisation of runs of columns. A long run takes a block, and a short one a warp.
#include <common.cuh>

struct Normalize {
    const float* input;
    const float* weights;  // [weight_runs][length]
    float* output;
    u32 runs;
    float epsilon;
};

KERNEL(normalize, Normalize) {
    start_next_kernel();
    const u32 length = CONSTANT(length), threads = CONSTANT(run_threads);
    const u32 run = threads == WARP ? blockIdx.x * warps() + warp() : blockIdx.x, own = threadIdx.x % threads;
    const float* weights = p.weights + REMAINDER(run, weight_runs) * length;
    // Requests for one line wait for each other, so only the first row asks.
    if (run < CONSTANT(weight_runs) && 32 * own < length) prefetch_line(weights + 32 * own);
    wait_for_inputs();
    if (run >= p.runs) return;

    // The first few of a thread's values, which are usually all, stay in its registers.
    constexpr u32 HELD = 8;
    const float* input = p.input + u64(run) * length;
    float weighted[HELD], squares = 0.0f;
    UNROLL for (u32 n = 0; n < HELD; n++) {
        const u32 i = n * threads + own;
        if (n * threads < length && i < length) squares += input[i] * input[i], weighted[n] = input[i] * weights[i];
    }
    for (u32 i = HELD * threads + own; i < length; i += threads) squares += input[i] * input[i];
    squares = threads == WARP ? warp_sum(squares) : block_sum(squares, (float*)shared_memory());

    const float scale = rsqrtf(squares * __fdividef(1.0f, length) + p.epsilon);
    const auto finish = [&](u32 i, float value) {
        float* output = p.output + u64(run) * length + i;
        // One thread adds to each value. The atomic only spares it the wait for a load.
        if (CONSTANT(accumulates)) atomicAdd(output, value * scale);
        else *output = value * scale;
    };
    UNROLL for (u32 n = 0; n < HELD; n++) {
        if (n * threads < length && n * threads + own < length) finish(n * threads + own, weighted[n]);
    }
    for (u32 i = HELD * threads + own; i < length; i += threads) finish(i, input[i] * weights[i]);
}
