// Attention over each token's chosen blocks, on the tensor cores. It reads nothing else of the cache.
//
// The grid is `[splits][listed tokens][KV heads x groups of 8 queries]`, so that neighbouring tokens
// find one head's pages in the L2 cache, and `merge.cu` follows. Eight warps take their share of the
// list in *rounds* of eight tiles, each in three steps:
//
//   scores   a warp for each tile
//   softmax  a warp for each query
//   values   a warp for each strip of columns, or for two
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

constexpr u32 WARPS = 8;
constexpr u32 QUERIES = 8;
constexpr u32 ROUND_BLOCKS = WARPS * TILE_BLOCKS;
constexpr u32 MOST_STRIPS = MAX_HEAD_SIZE / STRIP;
// The strips of keys, or the tiles of values, whose loads are under way together.
constexpr u32 AT_ONCE = 4;
// Whether a row is as the model made it, or rotated as codes are.
enum Space : u32 { UNROTATED, ROTATED };

// It follows the level table.
struct Shared {
    Block blocks[ROUND_BLOCKS];
    float4 scores[QUERIES][ROUND_BLOCKS + 1];
    // B operands, by tile: the weights of its positions, and those of its blocks, for their means.
    uint4 weights[WARPS][WARP];
    u32 block_weights[WARPS][WARP];
    float decays[QUERIES];

    // The queries as B operands: `[key strips][lane]`.
    DEVICE uint4* operands(u32 space) { return (uint4*)(this + 1) + space * CONSTANT(key_strips) * WARP; }

    // A query at first, and its sums at the end.
    DEVICE float* row(u32 space, u32 query) {
        return (float*)operands(2) +
               (space * QUERIES + query) * STRIP * max(CONSTANT(key_strips), CONSTANT(value_strips));
    }

    // The values' scales in f16: the round's positions in paired order.
    DEVICE u16* scales(u32 index) { return (u16*)row(2, 0) + index * ROUND_BLOCKS * BLOCK_TOKENS; }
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

// Adds the products of a tile's coded keys, means and all.
DEVICE void score_coded(const KeyReader& keys, const Block& block, Shared& shared, float (&scores)[4][2]) {
    const u32 strips = CONSTANT(key_strips);
    const bool is_sealed = keys.family() == SEALED;
    float sums[4][2] = {}, mean_scores[4] = {}, scales[AT_ONCE][4];
    if (is_sealed) keys.scales(block, 0, scales[0]);
    const auto add_scaled = [&](const float (&row_scales)[4]) {
        UNROLL for (u32 i = 0; i < 8; i++) {
            scores[i / 2][i % 2] += row_scales[i / 2] * sums[i / 2][i % 2];
            sums[i / 2][i % 2] = 0.0f;
        }
    };
    UNROLL_2 for (u32 first = 0; first < strips; first += AT_ONCE) {
        BlockCodes codes[AT_ONCE];
        uint4 means[AT_ONCE];
        UNROLL for (u32 n = 0; n < AT_ONCE; n++) {
            const u32 strip = min(first + n, strips - 1);
            codes[n] = keys.fetch(block, strip);
            means[n] = keys.mean<uint4>(block, STRIP * strip + 8 * in_quad());
            if (!is_sealed) keys.scales(block, strip, scales[n]);
        }
        UNROLL for (u32 n = 0; n < AT_ONCE; n++) {
            if (strips % AT_ONCE != 0 && first + n >= strips) continue;
            uint4 octets[4];
            keys.expand(codes[n], octets);
            multiply_octets<false>(sums, octets, shared.operands(ROTATED)[(first + n) * WARP + lane()]);
            if (!is_sealed) {
                add_scaled(scales[n]);
                continue;
            }
            const uint4 query = shared.operands(UNROTATED)[(first + n) * WARP + lane()];
            mma_f16(mean_scores, {means[n].x, 0, means[n].y, 0}, query.x, query.y);
            mma_f16(mean_scores, {means[n].z, 0, means[n].w, 0}, query.z, query.w);
        }
    }
    if (!is_sealed) return;
    add_scaled(scales[0]);
    UNROLL for (u32 i = 0; i < 8; i++) scores[i / 2][i % 2] += mean_scores[i % 2];
}

// A lane gets the scores of its block's four rows, for queries `2c` and `2c + 1`.
DEVICE void score(const KeyReader& keys, const Block& block, Shared& shared, float scale, float (&scores)[4][2]) {
    if (__any_sync(ALL_LANES, keys.is_coded(block))) score_coded(keys, block, shared, scores);
    if (__any_sync(ALL_LANES, keys.is_dense(block))) {
        UNROLL_2 for (u32 strip = 0; strip < CONSTANT(key_strips); strip++) {
            uint4 octets[4];
            keys.read_dense(block, strip, octets);
            multiply_octets<false>(scores, octets, shared.operands(UNROTATED)[strip * WARP + lane()]);
        }
    }
    UNROLL for (u32 i = 0; i < 8; i++) scores[i / 2][i % 2] =
        i / 2 < block.rows ? scores[i / 2][i % 2] * scale : MASKED;
}

// The scales of a block's values, on their way to shared memory. Lane `c` has every fourth strip's.
struct ValueScales {
    float scales[MOST_STRIPS / 4][4];

    static DEVICE bool has_turn(const ValueReader& values, u32 turn) {
        return 4 * turn < values.pages.scale_count() && 4 * turn + in_quad() < values.pages.scale_count();
    }

    DEVICE ValueScales(const ValueReader& values, const Block& block) {
        UNROLL for (u32 turn = 0; turn < MOST_STRIPS / 4; turn++) {
            if (has_turn(values, turn)) values.scales(block, 4 * turn + in_quad(), scales[turn]);
        }
    }

    DEVICE void store(const ValueReader& values, u32 index, Shared& shared) const {
        UNROLL for (u32 i = 0; i < MOST_STRIPS; i++) {
            if (!has_turn(values, i / 4)) continue;
            shared.scales(i / 4 * 4 + in_quad())[paired_order(BLOCK_TOKENS * index + i % 4)] =
                to_f16(scales[i / 4][i % 4]);
        }
    }
};

// A warp turns its query's scores into weights, two blocks in each lane. `softmax` is the highest score
// and the total so far.
DEVICE void weigh(Shared& shared, float2& softmax) {
    float own[8], raised = softmax.x;
    unpack(shared.scores[warp()][2 * lane()], own);
    unpack(shared.scores[warp()][2 * lane() + 1], own + 4);
    UNROLL for (float value : own) raised = fmaxf(raised, value);
    raised = warp_max(raised);
    UNROLL for (float& value : own) value = fast_exp2(value - raised);
    const float first = own[0] + own[1] + own[2] + own[3], second = own[4] + own[5] + own[6] + own[7];
    const float decay = fast_exp2(softmax.x - raised);
    softmax = {raised, softmax.y * decay + warp_sum(first + second)};

    u32 pairs[4];
    UNROLL for (u32 i = 0; i < 4; i++) {
        pairs[i] = CONSTANT(value_is_bfloat) ? bf16_pair(own[i], own[i + 4]) : small_f16_pair(own[i], own[i + 4]);
    }
    const u32 tile = quad(), taker = 4 * warp() + in_quad();
    shared.weights[tile][taker] = pack(pairs);
    shared.block_weights[tile][taker] = small_f16_pair(first, second);
    if (lane() == 0) shared.decays[warp()] = decay;
}

// The weighted values of one strip: `[space][a lane's four columns][its two queries]`.
struct StripSums {
    float sums[2][4][2] = {};

    DEVICE void decay(Shared& shared) {
        UNROLL for (u32 i = 0; i < 16; i++) sums[i / 8][i / 2 % 4][i % 2] *= shared.decays[2 * in_quad() + i % 2];
    }

    static DEVICE void own_blocks(Shared& shared, u32 tile, Block (&blocks)[2]) {
        UNROLL for (u32 i = 0; i < 2; i++) blocks[i] = shared.blocks[TILE_BLOCKS * tile + 2 * in_quad() + i];
    }

    // The two blocks' means take up half of a product's summed axis.
    DEVICE void add_means(const uint2 (&means)[2], u32 block_weights) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 first = half ? means[0].y : means[0].x, second = half ? means[1].y : means[1].x;
            const uint4 columns = {permute_bytes(first, second, 0x5410), permute_bytes(first, second, 0x7632), 0, 0};
            mma_f16(sums[UNROTATED][2 * half], columns, block_weights, 0);
        }
    }

    DEVICE void add_coded(const ValueReader& values, u32 strip, u32 first_tile, Shared& shared) {
        Block blocks[AT_ONCE][2];
        BlockCodes codes[AT_ONCE][2];
        uint2 means[AT_ONCE][2];
        UNROLL for (u32 n = 0; n < AT_ONCE; n++) {
            own_blocks(shared, first_tile + n, blocks[n]);
            UNROLL for (u32 i = 0; i < 2; i++) {
                codes[n][i] = values.fetch(blocks[n][i], strip);
                means[n][i] = values.mean<uint2>(blocks[n][i], values.column(strip));
            }
        }
        UNROLL for (u32 n = 0; n < AT_ONCE; n++) {
            const u32 tile = first_tile + n;
            const uint4 scales =
                load<uint4>(shared.scales(values.pages.scale_of_strip(strip)) + RUN * tile + 8 * in_quad());
            uint4 octets[4];
            values.expand(blocks[n], codes[n], octets);
            UNROLL for (uint4& octet : octets) octet = scale_octet(octet, scales);
            multiply_octets<false>(sums[ROTATED], octets, shared.weights[tile][lane()]);
            if (values.family() == SEALED) add_means(means[n], shared.block_weights[tile][lane()]);
        }
    }

    DEVICE void add_dense(const ValueReader& values, u32 strip, u32 tile, Shared& shared) {
        Block blocks[2];
        uint4 octets[4];
        own_blocks(shared, tile, blocks);
        values.read_dense(blocks, strip, octets);
        if (CONSTANT(value_is_bfloat)) multiply_octets<true>(sums[UNROTATED], octets, shared.weights[tile][lane()]);
        else multiply_octets<false>(sums[UNROTATED], octets, shared.weights[tile][lane()]);
    }

    // Adds a round, of which so many tiles are in use.
    DEVICE void add(const ValueReader& values, u32 strip, u32 tiles, Shared& shared) {
        decay(shared);
        if (values.family() != DENSE) {
            ROLLED for (u32 first = 0; first < tiles; first += AT_ONCE) add_coded(values, strip, first, shared);
        }
        if (values.family() == DENSE) {
            UNROLL_4 for (u32 tile = 0; tile < WARPS; tile++) add_dense(values, strip, tile, shared);
        }
        if (values.family() != SEALED) return;
        // Four bits for each tile, of which any says that it has rows in a slot.
        const u32 in_slots = __ballot_sync(
            ALL_LANES, values.is_dense(shared.blocks[2 * lane()]) || values.is_dense(shared.blocks[2 * lane() + 1]));
        ROLLED for (u32 tile = 0; tile < tiles && in_slots >> 4 * tile != 0; tile++) {
            if (in_slots >> 4 * tile & 15) add_dense(values, strip, tile, shared);
        }
    }

    DEVICE void hand_in(u32 strip, Shared& shared) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 space = i / 2, q = i % 2;
            store(shared.row(space, 2 * in_quad() + q) + ValueReader::column(strip),
                  float4{sums[space][0][q], sums[space][1][q], sums[space][2][q], sums[space][3][q]});
        }
    }
};

KERNEL(sparse, Sparse) {
    start_next_kernel();
    const Cache& cache = p.cache;
    Shared& shared = *(Shared*)(shared_memory() + LevelTable::bytes());
    const u32 token = p.tokens[blockIdx.y], kv_head = DIVIDED(blockIdx.z, passes), own_warp = uniform_warp();
    const Segment segment = cache.segments[cache.token_segments[token]];
    const u32 entries = min(divide_up(segment.position + token - segment.first_token + 1, BLOCK_TOKENS), p.budget + 1);
    const KeyReader keys = {{cache, segment, cache.pages(KEYS), kv_head}};
    const ValueReader values = {{cache, segment, cache.pages(VALUES), kv_head}};
    LevelTable::fill(keys.pages.codec, KEYS, false);
    LevelTable::fill(values.pages.codec, VALUES, false);
    wait_for_inputs();
    const u32 own_entry = threadIdx.x / 4;
    Block block = find_block(p, segment, token, ROUND_BLOCKS * blockIdx.x + own_entry);

    // Each warp has a query. Those past the end of the group repeat its last, and store nothing.
    const u32 in_group = REMAINDER(blockIdx.z, passes) * QUERIES + own_warp;
    const u32 head = kv_head * cache.group() + min(in_group, cache.group() - 1);
    float *plain = shared.row(UNROTATED, own_warp), *rotated = shared.row(ROTATED, own_warp);
    load_query(cache, p.queries + (u64(token) * cache.heads() + head) * cache.head_size(), kv_head, plain);
    __syncwarp();
    store_query(plain, own_warp, shared.operands(UNROTATED), false);
    keys.pages.codec.rotation.apply(plain, keys.pages.width(), false);
    store_query(plain, own_warp, shared.operands(ROTATED), true);
    __syncthreads();

    float2 softmax = {LOWEST_SCORE, 0.0f};
    StripSums sums[MOST_STRIPS / WARPS];
    const auto has_strip = [&](u32 turn) {
        return WARPS * turn < values.pages.strips && WARPS * turn + own_warp < values.pages.strips;
    };
    ROLLED for (u32 first = ROUND_BLOCKS * blockIdx.x; first < entries; first += ROUND_BLOCKS * gridDim.x) {
        const Block next = find_block(p, segment, token, first + ROUND_BLOCKS * gridDim.x + own_entry);
        const ValueScales scales(values, block);
        float scores[4][2] = {};
        score(keys, block, shared, p.scale, scores);
        __syncthreads();
        if (in_quad() == 0) shared.blocks[own_entry] = block;
        scales.store(values, own_entry, shared);
        UNROLL for (u32 q = 0; q < 2; q++) {
            shared.scores[2 * in_quad() + q][own_entry] = {scores[0][q], scores[1][q], scores[2][q], scores[3][q]};
        }
        __syncthreads();
        weigh(shared, softmax);
        __syncthreads();
        const u32 tiles = min(divide_up(entries - first, TILE_BLOCKS), WARPS);
        UNROLL for (u32 turn = 0; turn < MOST_STRIPS / WARPS; turn++) {
            if (has_strip(turn)) sums[turn].add(values, WARPS * turn + own_warp, tiles, shared);
        }
        block = next;
    }
    UNROLL for (u32 turn = 0; turn < MOST_STRIPS / WARPS; turn++) {
        if (has_strip(turn)) sums[turn].hand_in(WARPS * turn + own_warp, shared);
    }
    __syncthreads();

    const u32 width = values.pages.width();
    if (values.family() == SEALED) values.pages.codec.rotation.apply(plain, width, false);
    if (in_group >= cache.group()) return;
    const u64 partial = (u64(blockIdx.y) * cache.heads() + head) * gridDim.x + blockIdx.x;
    if (lane() == 0) p.partials.totals[partial] = softmax;
    for (u32 i = lane(); i < width; i += WARP) p.partials.sums[partial * width + i] = plain[i] + rotated[i];
}
