// Gives the host what it needs for the experts that the card does not hold: each token's choices and its
// row. The grid is `[tokens]`.
#include <experts/router.cuh>

struct HandOver {
    Router router;
    const float* stream;  // [tokens][width]
    Choice* choices;      // [tokens][used], in the host's memory
    float* rows;          // [tokens][width], there too
};

KERNEL(hand_over, HandOver) {
    const u32 token = blockIdx.x, width = CONSTANT(width);
    wait_for_inputs();
    ROLLED for (u32 column = threadIdx.x; column < width; column += blockDim.x) p.rows[u64(token) * width + column] =
        p.stream[u64(token) * width + column];
    if (uniform_warp() != 0) return;
    const Choice choice = p.router.choose(token, used());
    if (lane() < used()) p.choices[token * used() + lane()] = choice;
}
