// RMS normalisation of runs of columns. A long run takes a block, and a short one a warp.
//
// It can take on the op before it, which adds a row to the runs as `streams.cu` would, and the op after
// it, which makes a scaled copy of the output.
#include <activation.cuh>

struct Normalize {
    float* input;
    const float* weights;  // [weight_runs][length]
    float* output;
    const float* row;    // [rows][length]
    const float* gates;  // [rows][weight_runs]
    float* copy;
    u32 runs;
    float epsilon, copy_scale;
    u32 padding;
};

// The first few of a thread's values, which are usually all, stay in its registers.
constexpr u32 HELD = 8;

KERNEL(normalize, Normalize) {
    // A product usually follows, and can fetch its weights meanwhile.
    start_next_kernel();
    const u32 length = CONSTANT(length), threads = CONSTANT(run_threads);
    const bool adds_row = CONSTANT(adds_row), accumulates = CONSTANT(accumulates), makes_copy = CONSTANT(makes_copy);
    const u32 run = threads == WARP ? blockIdx.x * warps() + warp() : blockIdx.x, own = threadIdx.x % threads;
    const u64 start = u64(run) * length;
    const float* weights = p.weights + REMAINDER(run, weight_runs) * length;
    const float* row = p.row + u64(DIVIDED(run, weight_runs)) * length;
    const auto for_each_held = [&](auto visit) {
        UNROLL for (u32 n = 0; n < HELD; n++) {
            if (n * threads < length && n * threads + own < length) visit(n, n * threads + own);
        }
    };
    float own_weights[HELD];
    for_each_held([&](u32 n, u32 i) { own_weights[n] = weights[i]; });
    wait_for_inputs();
    if (run >= p.runs) return;

    const float gate = adds_row ? p.gates[run] : 0.0f;
    float values[HELD], added[HELD], sums[HELD], squares = 0.0f;
    for_each_held([&](u32 n, u32 i) {
        values[n] = p.input[start + i];
        added[n] = adds_row ? row[i] : 0.0f;
        sums[n] = accumulates ? p.output[start + i] : 0.0f;
    });
    const auto measure = [&](u32 i, float value, float of_row) {
        if (adds_row) p.input[start + i] = value += 2.0f * sigmoid(gate) * of_row;
        squares += value * value;
        return value;
    };
    for_each_held([&](u32 n, u32 i) { values[n] = measure(i, values[n], added[n]); });
    for (u32 i = HELD * threads + own; i < length; i += threads)
        measure(i, p.input[start + i], adds_row ? row[i] : 0.0f);
    squares = threads == WARP ? warp_sum(squares) : block_sum(squares, (float*)shared_memory());

    const float scale = rsqrtf(squares * __fdividef(1.0f, length) + p.epsilon);
    const auto finish = [&](u32 i, float weighted, float sum) {
        p.output[start + i] = sum += weighted * scale;
        if (makes_copy) p.copy[start + i] = sum * p.copy_scale;
    };
    for_each_held([&](u32 n, u32 i) { finish(i, values[n] * own_weights[n], sums[n]); });
    for (u32 i = HELD * threads + own; i < length; i += threads) {
        finish(i, p.input[start + i] * weights[i], accumulates ? p.output[start + i] : 0.0f);
    }
}
