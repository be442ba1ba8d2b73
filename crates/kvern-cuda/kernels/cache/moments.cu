// The first half of the key metric (`MetricTables::fit`): the second moments of a page's queries,
// averaged over later turns and rotated on one side.
//
// The grid is `[pages x KV heads][strips of rows]`, with 8 warps. They take the page's queries `TOKENS` at
// a time: all of them, unless the card has too little shared memory for that.
#include <cache/full_pages.cuh>

struct Moments {
    Cache cache;
    FullPages full;
    const float2* to_last_row;  // [PAGE_TOKENS][pairs]: cosine and sine
    const float* products;      // [stride][stride][3]
    float* half_rotated;        // [pages x KV heads][stride + 1][stride]: R M, and then M's diagonal
    u32 pairs, padding;
};

constexpr u32 OCTETS = TOKENS / 8;
// The warps that turn the same dimensions, 16 tokens each.
constexpr u32 TURNING_WARPS = TOKENS / 16;

// Where eight tokens' values of one dimension lie. Dimensions take them in different orders, to
// spread the banks.
DEVICE u32 turned_index(u32 dimension, u32 octet) {
    return dimension * OCTETS + (octet ^ dimension % 2 * 4 ^ dimension / 2 % 4) % OCTETS;
}

DEVICE u32 partner(const Moments& p, u32 i) { return i < p.pairs ? i + p.pairs : i < 2 * p.pairs ? i - p.pairs : i; }

// Turns some queries to the page's last row.
DEVICE void turn_queries(const Moments& p, const u16* queries, u32 first_token, u32 size, uint4* turned) {
    const u32 share = warp() % TURNING_WARPS;
    ROLLED for (u32 i = WARP * (warp() / TURNING_WARPS) + lane(); i < size; i += WARP * 8 / TURNING_WARPS) {
        const bool is_first = i < p.pairs, is_turned = i < 2 * p.pairs;
        u32 pairs[8];
        UNROLL for (u32 n = 0; n < 8; n++) {
            float two[2];
            UNROLL for (u32 second = 0; second < 2; second++) {
                const u32 token = first_token + 16 * share + 2 * n + second;
                const float2 turn = is_turned ? __ldg(p.to_last_row + token * p.pairs + (is_first ? i : i - p.pairs))
                                              : float2{1.0f, 0.0f};
                const float own = from_f16(queries[token * size + i]),
                            other = from_f16(queries[token * size + partner(p, i)]);
                two[second] = own * turn.x + other * (is_first ? -turn.y : turn.y);
            }
            pairs[n] = f16_pair(two[0], two[1]);
        }
        turned[turned_index(i, 2 * share)] = pack(pairs), turned[turned_index(i, 2 * share + 1)] = pack(pairs + 4);
    }
}

// Adds their moments to the block's strip of rows.
DEVICE void add_moments(const Moments& p, const uint4* turned, u32 size, bool is_first, float* rows, float* diagonal) {
    // A product takes 8 rows above their partners, so that a lane gets all four moments of an entry.
    const u32 i = STRIP * blockIdx.y + 8 * (warp() % 4) + quad();
    const auto tokens = [&](u32 dimension, u32 n) { return turned[turned_index(dimension, 4 * n + in_quad())]; };
    uint4 upper[OCTETS / 4], lower[OCTETS / 4];
    UNROLL for (u32 n = 0; n < OCTETS / 4; n++) upper[n] = tokens(i, n), lower[n] = tokens(partner(p, i), n);
    UNROLL_2 for (u32 first = 8 * (warp() / 4); first < size; first += 16) {
        float sums[2][4] = {};  // with the columns, and with their partners
        UNROLL for (u32 n = 0; n < OCTETS / 2; n++) {
            const uint4 a = upper[n / 2], below = lower[n / 2],
                        b = tokens(n % 2 ? partner(p, first + quad()) : first + quad(), n / 2);
            mma_f16(sums[n % 2], {a.x, below.x, a.y, below.y}, b.x, b.y);
            mma_f16(sums[n % 2], {a.z, below.z, a.w, below.w}, b.z, b.w);
        }
        UNROLL for (u32 n = 0; n < 2; n++) {
            const u32 j = first + 2 * in_quad() + n;
            const float* entry = p.products + 3 * (i * size + j);
            const float cc = __ldg(entry), cs = __ldg(entry + 1), ss = __ldg(entry + 2),
                        sc = __ldg(p.products + 3 * (j * size + i) + 1);
            const float mean = cc * sums[0][n] + cs * sums[1][n] + sc * sums[0][2 + n] + ss * sums[1][2 + n];
            float& sum = rows[i % STRIP * size + j];
            sum = is_first ? mean : sum + mean;
            if (i == j) diagonal[i] = sum;
        }
    }
}

KERNEL(moments, Moments) {
    start_next_kernel();
    const Cache& cache = p.cache;
    const u32 size = cache.pages(KEYS).stride, head = blockIdx.x % cache.kv_heads(), first_row = STRIP * blockIdx.y;
    const u16* queries = (const u16*)(p.full.slot(cache, blockIdx.x / cache.kv_heads()) + cache.kept_query(head, 0));
    uint4* turned = (uint4*)shared_memory();         // f16 [size][TOKENS]
    float* rows = (float*)(turned + size * OCTETS);  // [STRIP][size]
    float* matrix = p.half_rotated + u64(blockIdx.x) * (size + 1) * size;
    wait_for_inputs();

    ROLLED for (u32 first_token = 0; first_token < PAGE_TOKENS; first_token += TOKENS) {
        turn_queries(p, queries, first_token, size, turned);
        __syncthreads();
        add_moments(p, turned, size, first_token == 0, rows, matrix + size * size);
        __syncthreads();
    }

    // The matrix is symmetric, so its rotated rows are the columns of R M.
    float* own_rows = rows + 4 * warp() * size;
    cache.pages(KEYS).codec.rotation.apply(own_rows, 4 * size, false);
    ROLLED for (u32 j = lane(); j < size; j += WARP) {
        const float4 column = {own_rows[j], own_rows[size + j], own_rows[2 * size + j], own_rows[3 * size + j]};
        store(matrix + j * size + first_row + 4 * warp(), column);
    }
}
