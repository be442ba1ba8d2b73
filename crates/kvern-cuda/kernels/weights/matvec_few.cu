// Products for up to `GROUPS` groups of 8 tokens. Each token gets the very bits that `matvec.cu` gives it.
//
// Their activations would not fit shared memory, so `round_tiles.cu` rounds them first, while the rings
// fill. A warp loads its operands from there, and keeps them for as long as it stays in one column tile.
#include <weights/matvec_ring.cuh>
#include <weights/matvec_tile.cuh>
#include <weights/rounding.cuh>

struct MatvecFew {
    Product product;
    NextWeights at_start, at_end;
    const RoundedGroup* rounded;
    float epsilon;
    u32 padding;
};

// `[turns][classes][pairs of tokens][g]`: both tokens' sums of row `g`, and then of row `g + 8`.
struct Sums {
    u32 pairs;

    DEVICE float4& at(u32 turn, u32 own_class, u32 pair) const {
        return start()[((turn * classes() + own_class) * pairs + pair) * 8 + quad()];
    }

    static DEVICE float4* start() { return (float4*)(shared_memory() + CONSTANT(ring_bytes)); }

    // Over the classes, in the order of `matvec.cu`.
    DEVICE void join(u32 turn, u32 pair, float (&joined)[4]) const {
        float parts[4][4] = {};
        UNROLL for (u32 source = 0; source < WARP; source++) {
            if (source >= classes()) continue;
            float own[4];
            unpack(at(turn, source, pair), own);
            UNROLL for (u32 i = 0; i < 4; i++) parts[source % 4][i] += own[i];
        }
        UNROLL for (u32 i = 0; i < 4; i++) joined[i] = (parts[0][i] + parts[1][i]) + (parts[2][i] + parts[3][i]);
    }
};

KERNEL(matvec_few, MatvecFew) {
    const Target& target = p.product.target_of(blockIdx.x);
    const u32 tokens = p.product.tokens;
    const OwnRows rows(target);
    const auto tiles = own_tiles(rows.turns, rows);
    tiles.start_copies(0, Ring::DEPTH);
    p.product.grids.fill();
    p.at_start.prefetch();
    const Sums sums = {divide_up(tokens, 2)};
    ROLLED for (u32 i = threadIdx.x; i < rows.turns * classes() * sums.pairs * 8; i += WARP * block_warps())
        Sums::start()[i] = {};
    __syncthreads();
    wait_for_inputs();
    start_next_kernel();

    // The columns beyond the last token stay zero.
    Operand operands[GROUPS] = {};
    float2 scales[GROUPS];
    u32 loaded = NONE;
    const auto load_operands = [&](u32 column_tile) {
        if (column_tile == loaded) return;
        loaded = column_tile;
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            const RoundedGroup& from = p.rounded[column_tile * GROUPS + group];
            scales[group] = load<float2>(from.scales + 2 * in_quad());
            if (8 * group + quad() >= tokens) continue;
            UNROLL for (u32 i = 0; i < 2 * SLABS; i++) operands[group].pairs[i] = from.pairs[i][lane()];
            operands[group].slab_sums = load<float4>(from.slab_sums[lane()]);
        }
    };
    tiles.for_each(load_operands, [&](const WeightFormat& format, const u8* tile, u32 turn, u32 column_tile) {
        float own[GROUPS][4];
        multiply_tile(format, tile, operands, own);
        UNROLL for (u32 group = 0; group < GROUPS; group++) {
            const u32 pair = 4 * group + in_quad();
            if (pair >= sums.pairs) continue;
            float4& place = sums.at(turn, class_of(column_tile), pair);
            float held[4];
            unpack(place, held);
            UNROLL for (u32 i = 0; i < 4; i++) held[i] =
                fmaf(i % 2 ? scales[group].y : scales[group].x, own[group][i], held[i]);
            place = pack(held);
        }
    });
    p.at_end.prefetch();

    // `[tokens]`, where the experts' kernels keep their choices.
    float* norm_scales = (float*)(shared_memory() + CONSTANT(choices_offset));
    ROLLED for (u32 token = tiles.ring.own_warp; token < tokens; token += block_warps()) {
        const auto squares_of = [&](u32 tile) { return p.rounded[tile * GROUPS + token / 8].squares[token % 8]; };
        const float scale = norm_scale(CONSTANT(cols), p.epsilon, squares_of);
        if (lane() == 0) norm_scales[token] = scale;
    }
    __syncthreads();
    ROLLED for (u32 job = warp(); job < rows.turns * GROUPS; job += block_warps()) {
        const u32 turn = job / GROUPS, pair = 4 * (job % GROUPS) + in_quad();
        if (pair >= sums.pairs) continue;
        float joined[4];
        sums.join(turn, pair, joined);
        UNROLL for (u32 i = 0; i < 2; i++) {
            const u32 token = 2 * pair + i;
            if (token >= tokens) continue;
            target.output.finish(target.values + u64(token) * target.output.rows, rows.row_tile(turn), quad(),
                                 __fmul_rn(joined[i], norm_scales[token]),
                                 __fmul_rn(joined[2 + i], norm_scales[token]));
        }
    }
}
