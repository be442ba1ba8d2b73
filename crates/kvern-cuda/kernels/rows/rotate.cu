// RoPE and a temperature, from one buffer to another. The grid is `[tokens][groups of columns]`.
#include <cache/pages.cuh>

struct Rotate {
    const float* input;  // [tokens][heads][head_size]
    float* output;
    const Segment* segments;
    const u32* token_segments;
    const double* frequencies;  // [pairs]: whole turns for each position
    u32 width, head_size, pairs, has_adjacent_pairs;
    float strength;  // of the temperature
    u32 period;
};

KERNEL(rotate, Rotate) {
    start_next_kernel();
    const u32 token = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    const Segment segment = p.segments[p.token_segments[token]];
    const u32 position = segment.position + token - segment.first_token;
    const u32 i = column % p.head_size;
    wait_for_inputs();
    if (column >= p.width) return;

    const u64 index = u64(token) * p.width + column;
    const float* head = p.input + index - i;
    float value = head[i];
    // Whatever the pairing, a pair ends up in dimensions `pair` and `pair + pairs`.
    if (i < 2 * p.pairs) {
        const u32 pair = i < p.pairs ? i : i - p.pairs;
        const double angle = position * p.frequencies[pair];
        float sine, cosine;
        sincospif(2.0 * (angle - rint(angle)), &sine, &cosine);
        const float a = head[p.has_adjacent_pairs ? 2 * pair : pair];
        const float b = head[p.has_adjacent_pairs ? 2 * pair + 1 : pair + p.pairs];
        value = i < p.pairs ? a * cosine - b * sine : a * sine + b * cosine;
    }
    p.output[index] = value * (1.0f + p.strength * logf(1.0f + position / p.period));
}
