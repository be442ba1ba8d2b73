// Attention over each token's chosen blocks, in f32. It reads nothing else of the cache.
//
// The grid is `[splits][KV heads x groups of 8 queries][listed tokens]`, and `merge.cu` follows. A block
// of eight warps takes its share of the list in tiles of 32 blocks, each in three steps:
//
//   scores   eight threads for each block, which divide its columns
//   softmax  a warp for each query
//   values   a thread for each four columns and each part of the tile
#include <attention/partials.cuh>
#include <attention/sparse_reader.cuh>

struct Sparse {
    Cache cache;
    Partials partials;
    const u32* tokens;
    const float* queries;  // [tokens][heads][head_size]
    const float* lists;    // [tokens][budget]
    float scale;           // to scores in bits
    u32 budget;
};

constexpr u32 QUERIES = 8;
// Whether a row is as the model made it, or rotated as codes are.
enum Space : u32 { UNROTATED, ROTATED };

struct Shared {
    float4 weights[QUERIES][PAGE_BLOCKS];  // scores at first
    Block blocks[PAGE_BLOCKS];
    float levels[2][16];
    float decays[QUERIES];

    // `[space][QUERIES][width]` follows: the queries, and at the end the sums.
    DEVICE float* row(u32 space, u32 query, u32 width) {
        return (float*)(this + 1) + (space * QUERIES + query) * width;
    }
};

// Entry `index` of a token's list, which its own unfinished block follows.
DEVICE Block find_block(const Sparse& p, const Segment& segment, u32 token, u32 index) {
    const u32 end = segment.position + token - segment.first_token + 1, whole = end / BLOCK_TOKENS;
    const u32 listed = min(whole, p.budget);
    if (index > listed || (index == listed && end % BLOCK_TOKENS == 0)) return {};
    const float entry = index < listed ? fminf(fmaxf(p.lists[u64(token) * p.budget + index], 0.0f), 1e9f) : 0.0f;
    const u32 start = BLOCK_TOKENS * (index < listed ? min(u32(entry), whole - 1) : whole);
    const u32 in_slot = start / PAGE_TOKENS == segment.page_index() ? IN_OPEN_PAGE : start == 0 ? IN_SINKS : IN_PAGE;
    return {p.cache.page_table(segment)[start / PAGE_TOKENS], start % PAGE_TOKENS, min(end - start, BLOCK_TOKENS),
            in_slot};
}

DEVICE float dot(const float (&a)[4], float4 b) { return a[0] * b.x + a[1] * b.y + a[2] * b.z + a[3] * b.w; }

// A thread gets a block's four scores for query `threadIdx.x % 8`.
DEVICE float4 score(const BlockReader<KEYS>& keys, const Block& block, Shared& shared, float scale) {
    const u32 width = keys.pages.width(), space = keys.is_coded(block) ? ROTATED : UNROTATED;
    float sums[4][QUERIES] = {};
    UNROLL_2 for (u32 column = 4 * (threadIdx.x % 8); column < width && block.rows != 0; column += STRIP) {
        float rows[4][4], mean[4];
        keys.read(block, column, rows);
        if (keys.has_mean(block)) keys.mean(block, column, mean);
        UNROLL for (u32 query = 0; query < QUERIES; query++) {
            const float4 own = load<float4>(shared.row(space, query, width) + column);
            const float common =
                keys.has_mean(block) ? dot(mean, load<float4>(shared.row(UNROTATED, query, width) + column)) : 0.0f;
            UNROLL for (u32 row = 0; row < 4; row++) sums[row][query] += common + dot(rows[row], own);
        }
    }
    float scores[4];
    UNROLL for (u32 row = 0; row < 4; row++) {
        const float sum = gather_sums<QUERIES>(sums[row]);
        scores[row] = row < block.rows ? sum * scale : MASKED;
    }
    return pack(scores);
}

// A warp turns its query's scores into weights. `softmax` is the highest score and the total so far.
DEVICE void weigh(Shared& shared, float2& softmax) {
    float own[4];
    unpack(shared.weights[warp()][lane()], own);
    const float raised = fmaxf(softmax.x, warp_max(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]))));
    const float decay = fast_exp2(softmax.x - raised);
    UNROLL for (float& value : own) value = fast_exp2(value - raised);
    softmax = {raised, softmax.y * decay + warp_sum(own[0] + own[1] + own[2] + own[3])};
    shared.weights[warp()][lane()] = pack(own);
    if (lane() == 0) shared.decays[warp()] = decay;
}

// A thread's four columns of the weighted values.
struct Sums {
    float plain[QUERIES][4] = {}, rotated[QUERIES][4] = {};

    DEVICE void add(const BlockReader<VALUES>& values, u32 column, u32 part, Shared& shared) {
        UNROLL for (u32 i = 0; i < 4 * QUERIES; i++) {
            plain[i / 4][i % 4] *= shared.decays[i / 4], rotated[i / 4][i % 4] *= shared.decays[i / 4];
        }
        UNROLL_2 for (u32 index = part; index < PAGE_BLOCKS; index += CONSTANT(parts)) {
            const Block block = shared.blocks[index];
            if (block.rows == 0) continue;
            float rows[4][4], mean[4];
            values.read(block, column, rows);
            if (values.has_mean(block)) values.mean(block, column, mean);
            UNROLL for (u32 query = 0; query < QUERIES; query++) {
                const float4 weights = shared.weights[query][index];
                UNROLL for (u32 i = 0; i < 4; i++) {
                    const float sum = dot({rows[0][i], rows[1][i], rows[2][i], rows[3][i]}, weights);
                    if (values.is_coded(block)) rotated[query][i] += sum;
                    else plain[query][i] += sum;
                    if (values.has_mean(block))
                        plain[query][i] += mean[i] * (weights.x + weights.y + weights.z + weights.w);
                }
            }
        }
    }

    DEVICE void hand_in(u32 column, u32 width, bool is_first, Shared& shared) const {
        UNROLL for (u32 i = 0; i < 4 * QUERIES; i++) {
            float &to_plain = shared.row(UNROTATED, i / 4, width)[column + i % 4],
                  &to_rotated = shared.row(ROTATED, i / 4, width)[column + i % 4];
            to_plain = (is_first ? 0.0f : to_plain) + plain[i / 4][i % 4];
            to_rotated = (is_first ? 0.0f : to_rotated) + rotated[i / 4][i % 4];
        }
    }
};

KERNEL(sparse, Sparse) {
    start_next_kernel();
    const Cache& cache = p.cache;
    Shared& shared = *(Shared*)shared_memory();
    const u32 token = p.tokens[blockIdx.z], kv_head = DIVIDED(blockIdx.y, passes);
    const Segment segment = cache.segments[cache.token_segments[token]];
    const BlockReader<KEYS> keys = {cache, segment, cache.pages(KEYS), kv_head, shared.levels[KEYS]};
    const BlockReader<VALUES> values = {cache, segment, cache.pages(VALUES), kv_head, shared.levels[VALUES]};
    if (threadIdx.x < 16) {
        shared.levels[KEYS][lane()] = keys.pages.codec.levels[lane()];
        shared.levels[VALUES][lane()] = values.pages.codec.levels[lane()];
    }
    wait_for_inputs();

    // Each warp has a query. Those past the end of the group repeat its last, and store nothing.
    const u32 in_group = REMAINDER(blockIdx.y, passes) * QUERIES + warp();
    const u32 head = kv_head * cache.group() + min(in_group, cache.group() - 1);
    const u32 key_width = keys.pages.width(), width = values.pages.width();
    const float* query = p.queries + (u64(token) * cache.heads() + head) * cache.head_size();
    UNROLL for (u32 space = UNROTATED; space <= ROTATED; space++)
        load_query(cache, query, kv_head, shared.row(space, warp(), key_width));
    keys.pages.codec.rotation.apply(shared.row(ROTATED, warp(), key_width), key_width, false);

    const u32 column = 4 * REMAINDER(threadIdx.x, value_quads), part = DIVIDED(threadIdx.x, value_quads);
    const u32 entries = min(divide_up(segment.position + token - segment.first_token + 1, BLOCK_TOKENS), p.budget + 1);
    float2 softmax = {LOWEST_SCORE, 0.0f};
    Sums sums;
    ROLLED for (u32 first = PAGE_BLOCKS * blockIdx.x; first < entries; first += PAGE_BLOCKS * gridDim.x) {
        const Block block = find_block(p, segment, token, first + threadIdx.x / 8);
        __syncthreads();
        if (threadIdx.x % 8 == 0) shared.blocks[threadIdx.x / 8] = block;
        shared.weights[threadIdx.x % 8][threadIdx.x / 8] = score(keys, block, shared, p.scale);
        __syncthreads();
        weigh(shared, softmax);
        __syncthreads();
        if (part < CONSTANT(parts)) sums.add(values, column, part, shared);
    }
    // The parts take turns, so that their sum has a fixed order.
    ROLLED for (u32 turn = 0; turn < CONSTANT(parts); turn++) {
        __syncthreads();
        if (part == turn) sums.hand_in(column, width, turn == 0, shared);
    }
    __syncthreads();

    float *plain = shared.row(UNROTATED, warp(), width), *rotated = shared.row(ROTATED, warp(), width);
    if (values.pages.codec.coding.family == SEALED) values.pages.codec.rotation.apply(plain, width, false);
    if (in_group >= cache.group()) return;
    const u64 partial = (u64(blockIdx.z) * cache.heads() + head) * gridDim.x + blockIdx.x;
    if (lane() == 0) p.partials.totals[partial] = softmax;
    for (u32 i = lane(); i < width; i += WARP) p.partials.sums[partial * width + i] = plain[i] + rotated[i];
}
