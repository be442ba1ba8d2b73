// What the kernels share that take a span in chunks of tokens, on the tensor cores, for heads of `SIZE`.
//
// The grid is `[strips of columns][heads][spans]`. A block's first warps are *preparers*: they take
// the chunks in turn, and each works out in its own slot of shared memory whatever does not depend on
// the state. The other warps are *carriers*: each takes 16 columns of the state through every chunk.
//
// Factors are tf32, which has the precision of f16 and the range of f32, so nothing needs scaling.
#pragma once
#include <handover.cuh>
#include <recurrent/states.cuh>

constexpr u32 CHUNK = 16;
constexpr u32 PREPARERS = 4;
constexpr u32 CARRIED_COLUMNS = 16;
// The depth of one product, and the width of its sums.
constexpr u32 TILE = 8;
constexpr u32 LINE_VALUES = 32;

// `[token][channel]` and `[token][earlier token]`, padded so that no load's lanes meet in a bank.
using Rows = float[CHUNK][SIZE + 4];
using Square = float[CHUNK][CHUNK + 8];

// The tensor cores cut a factor's low bits off. This first adds about half of the last bit that they
// keep, so that the errors cancel on average.
constexpr float ROUNDING = 1.0f + 0.7f / 2048;

DEVICE uint4 as_words(float x, float y, float z, float w) {
    return {__float_as_uint(x), __float_as_uint(y), __float_as_uint(z), __float_as_uint(w)};
}

// A tile of sums as the A of another product. Its columns `2c` and `2c + 1` meet B's rows `c` and `c + 4`.
DEVICE uint4 as_factor(const float (&sums)[4]) {
    return as_words(ROUNDING * sums[0], ROUNDING * sums[2], ROUNDING * sums[1], ROUNDING * sums[3]);
}

DEVICE void multiply_add(float* sums, uint4 a, float b0, float b1) {
    mma_tf32(sums, a, __float_as_uint(b0), __float_as_uint(b1));
}

// One tile of channels as B: `x` and `y` for the first eight tokens, and `z` and `w` for the rest.
DEVICE uint4 load_channels(const Rows& rows, u32 tile) {
    return load_matrices(&rows[lane() % 8 + lane() / 16 * 8][TILE * tile + lane() / 8 % 2 * 4]);
}

// The tokens of a span from the start of one of its chunks on.
struct Place {
    u32 token;  // in the batch; a buffer has fewer than 2^32 values
    u32 left;

    DEVICE Place after(u32 chunks) const { return {token + CHUNK * chunks, left - min(left, CHUNK * chunks)}; }
};

// ---- Preparers

// Starts to copy a chunk's rows from `[tokens][pitch]`, with `filler` for tokens past the span's end,
// and asks the L2 cache for those of this warp's next chunk.
DEVICE void fetch_rows(Rows& to, const float* from, u32 pitch, Place place, float filler) {
    constexpr u32 ROW_LANES = SIZE / 4, ROWS_AT_ONCE = WARP / ROW_LANES;
    const u32 column = lane() % ROW_LANES * 4, count = min(place.left, CHUNK);
    u32 token = lane() / ROW_LANES;
    const float* source = from + (place.token + token) * pitch + column;
    UNROLL_4 for (; token < count; token += ROWS_AT_ONCE, source += ROWS_AT_ONCE * pitch) {
        start_copy_16(&to[token][column], source);
    }
    ROLLED for (; token < CHUNK; token += ROWS_AT_ONCE)
        store(&to[token][column], float4{filler, filler, filler, filler});

    const Place next = place.after(PREPARERS);
    UNROLL for (u32 first = 0; first < SIZE; first += WARP / CHUNK * LINE_VALUES) {
        const u32 row = lane() % CHUNK, start = first + lane() / CHUNK * LINE_VALUES;
        if (row < next.left) prefetch_line(from + (next.token + row) * pitch + start);
    }
}

DEVICE void wait_for_rows() {
    end_copy_group();
    wait_for_copies<0>();
    __syncwarp();
}

DEVICE u32 carriers() { return warps() - PREPARERS; }

// The slots are all of a block's shared memory. Each preparer hands its own to all the carriers.
template <class Slot> struct Slots {
    static DEVICE Slot& at(u32 slot) { return ((Slot*)shared_memory())[slot]; }

    // It lies in the padding of a row, since the slots can fill a consumer card's 99 KiB.
    static DEVICE Handover& handover(u32 slot) { return *(Handover*)(at(slot).queries[0] + SIZE); }

    // The block does this first.
    static DEVICE void prepare() {
        if (threadIdx.x < PREPARERS) handover(threadIdx.x).prepare(WARP, WARP * carriers());
        __syncthreads();
    }
};

// Calls `prepare(slot, place)` for each chunk that is this warp's.
template <class Slot, class Prepare> DEVICE void prepare_chunks(const Recurrence& span, Prepare prepare) {
    const u32 slot = uniform_warp();
    wait_for_inputs();
    ROLLED for (u32 chunk = slot; CHUNK * chunk < span.len; chunk += PREPARERS) {
        Slots<Slot>::handover(slot).begin_writing(chunk / PREPARERS);
        prepare(Slots<Slot>::at(slot), Place{span.first_token, span.len}.after(chunk));
        Slots<Slot>::handover(slot).end_writing();
    }
}

// ---- Carriers. Their matrices are transposed, with a row for each column of the state, so that the
// sums of one product are the A of the next. A lane's two rows are neighbouring columns.

// `[column][token]` as A.
struct TokenFactors {
    uint4 tiles[CHUNK / TILE];
};

// `[column][token]` as sums. Entry `i` of a tile is for its token `2c + i % 2`.
struct TokenSums {
    float tiles[CHUNK / TILE][4];

    DEVICE static u32 token(u32 tile) { return TILE * tile + 2 * in_quad(); }

    // From a lane's first column in `[tokens][pitch]`, with zeros past the span's end.
    DEVICE static TokenSums fetch(const float* from, u32 pitch, Place place) {
        TokenSums fetched;
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 row = token(i / 2) + i % 2;
            const uint2 pair = row < place.left ? stream_8(from + (place.token + row) * pitch) : uint2{};
            fetched.tiles[i / 2][i % 2] = __uint_as_float(pair.x);
            fetched.tiles[i / 2][i % 2 + 2] = __uint_as_float(pair.y);
        }
        return fetched;
    }

    DEVICE void save(float* to, u32 pitch, Place place, float scale) const {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 row = token(i / 2) + i % 2;
            const float2 pair = {scale * tiles[i / 2][i % 2], scale * tiles[i / 2][i % 2 + 2]};
            if (row < place.left) store(to + (place.token + row) * pitch, pair);
        }
    }

    DEVICE TokenFactors as_factors() const { return {{as_factor(tiles[0]), as_factor(tiles[1])}}; }

    // With each token's entries multiplied by its own factor.
    DEVICE TokenSums times(const float (&factors)[CHUNK]) const {
        TokenSums product;
        UNROLL for (u32 tile = 0; tile < CHUNK / TILE; tile++) {
            const float2 pair = load<float2>(factors + token(tile));
            UNROLL for (u32 i = 0; i < 4; i++) product.tiles[tile][i] = tiles[tile][i] * (i % 2 ? pair.y : pair.x);
        }
        return product;
    }

    // Adds to each token a weighted sum of `terms`, over the tokens up to itself.
    DEVICE void add_mixed(const TokenFactors& terms, const Square& weights) {
        UNROLL for (u32 tile = 0; tile < CHUNK / TILE; tile++) {
            UNROLL for (u32 earlier = 0; earlier <= tile; earlier++) {
                const float2 pair = load<float2>(&weights[TILE * tile + quad()][token(earlier)]);
                multiply_add(tiles[tile], terms.tiles[earlier], pair.x, pair.y);
            }
        }
    }
};

// `[column][key channel]` as sums. Entry `i` of a tile is for its channel `c + 4 * (i % 2)`.
struct CarriedState {
    float tiles[SIZE / TILE][4];

    // Where in a state a lane's entries start, which are for `column` and the next, and where each is from there.
    DEVICE static u32 start(u32 column) { return (blockIdx.y * SIZE + in_quad()) * SIZE + column; }
    DEVICE static u32 offset(u32 tile, u32 i) { return (TILE * tile + 4 * i) * SIZE; }

    DEVICE CarriedState(const float* from, u32 column) {
        UNROLL for (u32 tile = 0; tile < SIZE / TILE; tile++) {
            UNROLL for (u32 i = 0; i < 2; i++) {
                const float2 pair = from ? load<float2>(from + start(column) + offset(tile, i)) : float2{};
                tiles[tile][i] = pair.x, tiles[tile][i + 2] = pair.y;
            }
        }
    }

    DEVICE void save(float* to, u32 column) const {
        UNROLL for (u32 tile = 0; tile < SIZE / TILE; tile++) {
            UNROLL for (u32 i = 0; i < 2; i++) {
                store(to + start(column) + offset(tile, i), float2{tiles[tile][i], tiles[tile][i + 2]});
            }
        }
    }

    // Adds what each token's row reads from one tile of channels.
    DEVICE void read(u32 tile, const Rows& rows, TokenSums& sums) const {
        const uint4 a = as_factor(tiles[tile]), b = load_channels(rows, tile);
        mma_tf32(sums.tiles[0], a, b.x, b.y);
        mma_tf32(sums.tiles[1], a, b.z, b.w);
    }

    // Gains the outer product of each token's key and values.
    DEVICE void write(const Rows& keys, const TokenFactors& values) {
        const u32 channel = quad() / 2 + quad() % 2 * 4;
        UNROLL for (u32 half = 0; half < CHUNK / TILE; half++) {
            const u32 token = TokenSums::token(half);
            UNROLL for (u32 tile = 0; tile < SIZE / TILE; tile++) {
                const u32 own = TILE * tile + channel;
                multiply_add(tiles[tile], values.tiles[half], keys[token][own], keys[token + 1][own]);
            }
        }
    }
};

// A head's values and outputs, from its first column in the batch's first token.
struct Traffic {
    const float* values;
    u32 value_pitch;
    float* outputs;  // [tokens][heads][SIZE], or null for a span that gives only its state
    float scale;     // of the outputs
};

// Calls `advance(state, slot, values)` for each chunk in order, which gives its outputs.
template <class Slot, class Advance>
DEVICE void carry_state(const States& states, const Recurrence& span, const Traffic& traffic, Advance advance) {
    const u32 column = CARRIED_COLUMNS * (carriers() * blockIdx.x + warp() - PREPARERS) + 2 * quad();
    CarriedState state(states.from(span), column);
    wait_for_inputs();
    const float* source = traffic.values + column;
    Place place = {span.first_token, span.len};
    TokenSums next_values = TokenSums::fetch(source, traffic.value_pitch, place);
    ROLLED for (u32 chunk = 0; place.left > 0; chunk++, place = place.after(1)) {
        const u32 slot = chunk % PREPARERS;
        const TokenSums values = next_values;
        const Place refill = place.after(PREPARERS);
        next_values = TokenSums::fetch(source, traffic.value_pitch, place.after(1));
        if (lane() < min(refill.left, CHUNK)) prefetch_line(source + (refill.token + lane()) * traffic.value_pitch);

        Slots<Slot>::handover(slot).begin_reading(chunk / PREPARERS);
        const TokenSums outputs = advance(state, Slots<Slot>::at(slot), values);
        Slots<Slot>::handover(slot).end_reading();
        if (traffic.outputs) outputs.save(traffic.outputs + column, gridDim.y * SIZE, place, traffic.scale);
    }
    state.save(states.to(span), column);
}
