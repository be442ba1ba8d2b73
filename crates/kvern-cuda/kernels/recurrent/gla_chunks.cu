// Gated linear attention for long spans, in chunks (`chunks.cuh`).
//
// Within a chunk, the weight of an earlier token's value is the sum over channels of the query, the
// key, and the gates between the two. A preparer builds those products of gates by doubling, and never
// divides, so gates of 0 and 1 need no care. In a *run* of tokens, a query carries the gates from the
// run's start up to its own, and a key those after its own. The queries of one run and the keys of the
// run before then give their weights by a plain product, and the two runs are joined into one.
#include <recurrent/chunks.cuh>
#include <recurrent/gla.cuh>

// A quad of lanes starts with a run of two tokens, and so many joins make that a chunk.
constexpr u32 JOINS = 3;
// The channels that a lane takes at once.
constexpr u32 OWN = 4;

struct Prepared {
    float state_left[SIZE];  // by channel, the product of the chunk's gates
    Square to_output;        // what each value gives to a token's output
};

struct Slot {
    Rows queries, keys;  // as they are given, and then as they are in a run of the whole chunk
    union {
        Rows gates;
        Prepared prepared;
    };
};

// Sums over channels. Tokens go by their quad, and their place in its pair.
struct Weights {
    // By join, and the key's place: a tile `[query's place and quad][key's quad]`. Only the entries for
    // runs that met at that join mean anything.
    float across[JOINS][2][4];
    // A lane's shares for its own pair: each token with itself, and the second with the first.
    float own[2], within;
};

// Takes `OWN` channels of the lane's two tokens through every join.
DEVICE void join_runs(Slot& slot, u32 channel, Weights& weights) {
    float q[2][OWN], k[2][OWN], gates[2][OWN], run[OWN];
    UNROLL for (u32 place = 0; place < 2; place++) {
        const u32 token = 2 * quad() + place;
        unpack(load<float4>(&slot.queries[token][channel]), q[place]);
        unpack(load<float4>(&slot.keys[token][channel]), k[place]);
        unpack(load<float4>(&slot.gates[token][channel]), gates[place]);
    }
    UNROLL for (u32 i = 0; i < OWN; i++) {
        weights.own[0] += q[0][i] * k[0][i], weights.own[1] += q[1][i] * k[1][i];
        k[0][i] *= gates[1][i];
        weights.within += q[1][i] * k[0][i];
        run[i] = gates[0][i] * gates[1][i];
        q[0][i] *= ROUNDING * gates[0][i], q[1][i] *= ROUNDING * run[i];
        k[0][i] *= ROUNDING, k[1][i] *= ROUNDING;
    }
    UNROLL for (u32 join = 0; join < JOINS; join++) {
        UNROLL for (u32 i = 0; i < OWN; i += 2) {
            const uint4 queries = as_words(q[0][i], q[1][i], q[0][i + 1], q[1][i + 1]);
            UNROLL for (u32 place = 0; place < 2; place++) {
                multiply_add(weights.across[join][place], queries, k[place][i], k[place][i + 1]);
            }
        }
        const bool is_later = quad() >> join & 1;
        UNROLL for (u32 i = 0; i < OWN; i++) {
            const float other = from_lane_xor(run[i], 4 << join);
            const float before = is_later ? other : 1.0f, after = is_later ? 1.0f : other;
            q[0][i] *= before, q[1][i] *= before, k[0][i] *= after, k[1][i] *= after;
            run[i] *= other;
        }
    }
    UNROLL for (u32 place = 0; place < 2; place++) {
        store(&slot.queries[2 * quad() + place][channel], pack(q[place]));
        store(&slot.keys[2 * quad() + place][channel], pack(k[place]));
    }
    // This replaces the first token's gates, which only this lane reads.
    if (quad() == 0) store(slot.prepared.state_left + channel, pack(run));
}

// A lane has the weights of four neighbouring tokens for each token of its pair.
DEVICE void save_weights(Square& to, const Weights& weights) {
    const float within = warp_sum<1, 4>(weights.within);
    UNROLL for (u32 place = 0; place < 2; place++) {
        const float own = warp_sum<1, 4>(weights.own[place]);
        const u32 token = 2 * quad() + place;
        float row[4];
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 earlier = 4 * in_quad() + i;
            float weight = earlier == token ? own : within;
            // The highest bit in which two tokens differ tells at which join they met.
            UNROLL for (u32 join = 0; join < JOINS; join++) {
                if ((token ^ earlier) >= 2 << join) weight = weights.across[join][i % 2][2 * place + i / 2];
            }
            row[i] = earlier <= token ? ROUNDING * weight : 0.0f;
        }
        store(&to[token][4 * in_quad()], pack(row));
    }
}

DEVICE void prepare(const Gla& p, Slot& slot, Place place) {
    const u32 head = blockIdx.y * SIZE, pitch = gridDim.y * SIZE;
    // A token with gates of 1 and nothing else leaves the state as it is.
    fetch_rows(slot.queries, p.queries + head, pitch, place, 0.0f);
    fetch_rows(slot.keys, p.keys + head, pitch, place, 0.0f);
    fetch_rows(slot.gates, p.gates + head, pitch, place, 1.0f);
    wait_for_rows();

    // Neighbouring quads' rows are 8 banks apart, so a quad takes every other eight channels.
    const u32 own_channel = in_quad() % 2 * OWN + in_quad() / 2 * 4 * OWN;
    Weights weights = {};
    ROLLED for (u32 first = 0; first < SIZE; first += 8 * OWN) {
        UNROLL for (u32 i = 0; i < 2; i++) join_runs(slot, first + own_channel + 2 * OWN * i, weights);
    }
    __syncwarp();
    save_weights(slot.prepared.to_output, weights);
}

DEVICE TokenSums advance(CarriedState& state, const Slot& slot, const TokenSums& values) {
    // Even and odd tiles have their own sums, so that fewer products wait for each other.
    TokenSums reads[2] = {};
    UNROLL for (u32 tile = 0; tile < SIZE / TILE; tile += 2) {
        u32 left[4];
        unpack(load_matrices(slot.prepared.state_left + TILE * tile + lane() / 8 * 4), left);
        UNROLL for (u32 odd = 0; odd < 2; odd++) {
            state.read(tile + odd, slot.queries, reads[odd]);
            UNROLL for (u32 i = 0; i < 4; i++) state.tiles[tile + odd][i] *= __uint_as_float(left[2 * odd + i % 2]);
        }
    }
    const TokenFactors factors = values.as_factors();
    reads[0].add_mixed(factors, slot.prepared.to_output);
    state.write(slot.keys, factors);
    UNROLL for (u32 tile = 0; tile < CHUNK / TILE; tile++) {
        UNROLL for (u32 i = 0; i < 4; i++) reads[0].tiles[tile][i] += reads[1].tiles[tile][i];
    }
    return reads[0];
}

KERNEL(gla_chunks, Gla) {
    start_next_kernel();
    const Recurrence span = p.states.recurrences[blockIdx.z];
    Slots<Slot>::prepare();
    if (uniform_warp() < PREPARERS) {
        prepare_chunks<Slot>(span, [&](Slot& slot, Place place) { prepare(p, slot, place); });
    } else {
        float* outputs = blockIdx.z < p.whole_spans ? p.output + blockIdx.y * SIZE : nullptr;
        carry_state<Slot>(p.states, span, {p.values + blockIdx.y * SIZE, gridDim.y * SIZE, outputs, p.scale},
                          [](auto&... operands) { return advance(operands...); });
    }
}
