// One softmax over the splits, and one rotation back. A *job* is a head of a token, and a warp takes one.
// With `shares_job`, a block does: its warps read the splits side by side, and the first ends the job.
#include <attention/prefill_inputs.cuh>

struct Merge {
    Cache cache;
    Partials partials;
    const u32* tokens;
    float* output;                // [tokens][heads][head_size]
    const float* learned_logits;  // [heads], or null
    const float* queries;         // as `output`, where the scores are relative to a centre. Or null.
    u32 token_count, splits;
    float scale;        // to scores in bits
    u32 shares_centre;  // whether that is the first token's for all
};

// A warp finds the score that prefill has taken from all of a head's: that of its segment's centre.
DEVICE float centre_score(const Merge& p, u32 token, u32 head) {
    const Cache& cache = p.cache;
    const Segment segment = cache.segments[cache.token_segments[p.shares_centre ? p.tokens[0] : token]];
    const u16* centre = centre_key(cache, segment, cache.kv_head_of(head));
    const float* query = p.queries + (u64(token) * cache.heads() + head) * cache.head_size();
    float sum = 0.0f;
    for (u32 i = lane(); i < cache.head_size(); i += WARP) sum += query[i] * from_f16(centre[i]);
    return p.scale * warp_sum(sum);
}

constexpr u32 AT_ONCE = 16;

// Some splits of a job, merged, in a lane's four columns of a chunk.
struct Piece {
    float sums[4];
    float highest, total;

    // From split `first`, as many as one round of loads takes.
    static DEVICE Piece read(const Merge& p, u32 job, u32 width, u32 chunk_start, u32 first) {
        const float* sums = p.partials.sums + u64(job) * p.splits * width + min(chunk_start + 4 * lane(), width - 4);
        const u32 own_split = first + lane() % AT_ONCE;
        const float2 own =
            own_split < p.splits ? p.partials.totals[u64(job) * p.splits + own_split] : float2{LOWEST_SCORE, 0.0f};
        float parts[AT_ONCE][4];
        UNROLL for (u32 i = 0; i < AT_ONCE; i++)
            unpack(first + i < p.splits ? load<float4>(sums + (first + i) * width) : float4{}, parts[i]);
        Piece piece = {{}, warp_max<1, AT_ONCE>(own.x)};
        const float weight = fast_exp2(own.x - piece.highest);
        piece.total = warp_sum<1, AT_ONCE>(__fmul_rn(weight, own.y));
        UNROLL for (u32 i = 0; i < AT_ONCE; i++) {
            const float factor = __shfl_sync(ALL_LANES, weight, i);
            UNROLL for (u32 j = 0; j < 4; j++) piece.sums[j] = fmaf(factor, parts[i][j], piece.sums[j]);
        }
        return piece;
    }

    DEVICE void add(const Piece& other) {
        const float raised = fmaxf(highest, other.highest);
        const float kept = fast_exp2(highest - raised), factor = fast_exp2(other.highest - raised);
        highest = raised, total = fmaf(factor, other.total, __fmul_rn(total, kept));
        UNROLL for (u32 j = 0; j < 4; j++) sums[j] = fmaf(factor, other.sums[j], __fmul_rn(sums[j], kept));
    }
};

KERNEL(merge, Merge) {
    start_next_kernel();
    const Cache& cache = p.cache;
    const bool shares_job = CONSTANT(shares_job);
    const u32 own_warp = uniform_warp(), job = shares_job ? blockIdx.x : blockIdx.x * warps() + own_warp;
    const u32 listed = DIVIDED(cache.kv_head_of(job), kv_heads), head = job - listed * cache.heads(),
              width = cache.pages(VALUES).width();
    const bool has_job = job < p.token_count * cache.heads();
    const u32 token = has_job ? p.tokens[listed] : 0;
    const Rotation rotation = cache.pages(VALUES).codec.rotation;
    const float learned_logit = p.learned_logits ? p.learned_logits[head] : 0.0f;
    rotation.prefetch(true);
    if (rotation.staged_offset) rotation.wait_for_matrix(), __syncthreads();
    wait_for_inputs();
    if (!has_job) return;

    float* window = (float*)shared_memory() + own_warp * width;
    // After the one window of a shared job: `[rounds of loads][chunks][lanes]`.
    Piece* pieces = (Piece*)((float*)shared_memory() + width) + lane();
    const u32 chunks = divide_up(width, CHUNK), rounds = divide_up(p.splits, AT_ONCE);
    if (shares_job) {
        ROLLED for (u32 i = own_warp; i < rounds * chunks; i += warps()) pieces[WARP * i] =
            Piece::read(p, job, width, i % chunks * CHUNK, i / chunks * AT_ONCE);
        __syncthreads();
        if (own_warp != 0) return;
    }
    Piece merged;
    ROLLED for (u32 chunk = 0; chunk < chunks; chunk++) {
        const u32 column = CHUNK * chunk + 4 * lane();
        if (CONSTANT(has_one_split)) {
            merged.highest = p.partials.totals[job].x, merged.total = p.partials.totals[job].y;
            if (column < width) store(window + column, load<float4>(p.partials.sums + u64(job) * width + column));
            continue;
        }
        merged = {{}, LOWEST_SCORE};
        ROLLED for (u32 round = 0; round < rounds; round++) {
            merged.add(shares_job ? pieces[WARP * (round * chunks + chunk)]
                                  : Piece::read(p, job, width, CHUNK * chunk, AT_ONCE * round));
        }
        if (column < width) store(window + column, pack(merged.sums));
    }
    if (p.learned_logits)
        merged.total +=
            learned_weight(learned_logit, merged.highest + (p.queries ? centre_score(p, token, head) : 0.0f));
    store_output(cache, window, merged.total, cache.kv_head_of(head),
                 p.output + (u64(token) * cache.heads() + head) * cache.head_size());
}
