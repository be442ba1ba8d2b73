// Scores blocks on the tensor cores. The grid is `[groups of 8 tokens][groups of pages]`, and a warp
// takes a page's 32 keys at a time, as the A operand for all the tokens and heads.
#include <attention/octets.cuh>
#include <indexer/index.cuh>

struct ScoreBlocks {
    Index index;
    const float* queries;  // [tokens][heads][size]
};

constexpr u32 TOKENS = 8;
// The heads whose sums a lane holds at once.
constexpr u32 HELD_HEADS = 4;

// A lane gets the scores of blocks `4g` to `4g + 3` for tokens `2c` and `2c + 1`.
DEVICE void score_page(const u16* page, const uint4* operands, float (&scores)[4][2]) {
    const u32 size = CONSTANT(size), heads = CONSTANT(heads), strips = size / STRIP;
    ROLLED for (u32 first = 0; first < heads; first += HELD_HEADS) {
        float sums[HELD_HEADS][4][2] = {};
        UNROLL_4 for (u32 strip = 0; strip < strips; strip++) {
            uint4 octets[4];
            UNROLL for (u32 i = 0; i < 4; i++) octets[i] =
                load<uint4>(page + (4 * quad() + i) * size + STRIP * strip + 8 * in_quad());
            UNROLL for (u32 head = 0; head < HELD_HEADS; head++) {
                if (first + head < heads)
                    multiply_octets<false>(sums[head], octets,
                                           operands[((first + head) * strips + strip) * WARP + lane()]);
            }
        }
        UNROLL for (u32 i = 0; i < 8 * HELD_HEADS; i++) scores[i / 2 % 4][i % 2] +=
            fmaxf(sums[i / 8][i / 2 % 4][i % 2], 0.0f);
    }
}

KERNEL(score_blocks, ScoreBlocks) {
    start_next_kernel();
    const Index& index = p.index;
    const u32 width = CONSTANT(heads) * CONSTANT(size);
    const u32 first = index.first_token + TOKENS * blockIdx.x, end = min(first + TOKENS, index.end_token);
    wait_for_inputs();

    // The queries as B operands: `[heads][strips][lane]`.
    uint4* operands = (uint4*)shared_memory();
    const float* query = p.queries + u64(min(first + quad(), end - 1)) * width + 8 * in_quad();
    for (u32 strip = warp(); strip < width / STRIP; strip += warps()) {
        const float4 a = load<float4>(query + STRIP * strip), b = load<float4>(query + STRIP * strip + 4);
        operands[strip * WARP + lane()] = {f16_pair(a.x, a.y), f16_pair(a.z, a.w), f16_pair(b.x, b.y),
                                           f16_pair(b.z, b.w)};
    }
    __syncthreads();

    // The tokens of one segment share their keys.
    ROLLED for (u32 start = first, stop; start < end; start = stop) {
        const Segment segment = index.segment_of(start);
        stop = min(end, segment.first_token + segment.len);
        if (Index::blocks(segment, stop - 1) <= index.budget) continue;
        ROLLED for (u32 page = blockIdx.y * warps() + uniform_warp(); page <= segment.page_index();
                    page += gridDim.y * warps()) {
            float scores[4][2] = {};
            score_page(index.page(segment, page), operands, scores);
            UNROLL for (u32 q = 0; q < 2; q++) {
                const u32 token = first + 2 * in_quad() + q;
                if (token < start || token >= stop) continue;
                u32* row = index.scores + (token - index.first_token) * index.stride;
                store(row + page * PAGE_BLOCKS + 4 * quad(),
                      float4{scores[0][q], scores[1][q], scores[2][q], scores[3][q]});
            }
        }
    }
}
