// Codes a full page of f16 rows, as `PageLayout::seal` does.
//
// The grid is `[runs of 32 rows][pages x KV heads][sides]`, with 8 warps. Lane `l` of warp `w` tries
// the `w`-th scale on row `l`. With `SPILLS`, for wide heads on a card with little shared memory, the
// rows lie in global memory.
#include <cache/full_pages.cuh>
#include <cache/metric.cuh>

struct Seal {
    Cache cache;
    // It has no segments for a buffer, whose page `i` comes from spare slot `i`.
    FullPages full;
    const float* factors;  // from `factor.cu`, for keys
    float* row_scales;     // [sides][pages x KV heads][PAGE_TOKENS]
    float* spilled_rows;   // [the grid's blocks][RUN][pitch]
    u32* counters;         // [sides][pages x KV heads]
    float trials[TRIALS];
    u32 first_side, padding;
};

constexpr u32 TRIAL_THREADS = TRIALS * WARP;

struct Shared {
    u32 pitch;
    float* rows;     // [RUN][pitch]: centred and rotated, and then times G
    float* mean;     // [stride]
    float* weights;  // [PAGE_TOKENS], of the rows in the mean
    float* sums;     // [2][256]
    i8* levels;      // [kept columns][TRIAL_THREADS]
    float* metric;   // one block of G, for keys

    DEVICE Shared(u32 stride, float* spilled_rows) : pitch(stride + 4) {
        const u64 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        rows = SPILLS ? spilled_rows + block * RUN * pitch : (float*)shared_memory();
        mean = (float*)shared_memory() + (SPILLS ? 0 : RUN * pitch);
        weights = mean + stride;
        sums = weights + PAGE_TOKENS;
        levels = (i8*)(sums + 512);
        metric = (float*)(levels + CONSTANT(kept_columns) * TRIAL_THREADS);
    }

    DEVICE i8* levels_from(u32 column) const { return levels + REMAINDER(column, kept_columns) * TRIAL_THREADS; }
};

// Every block of a head finds the same mean, rounded as it is stored.
DEVICE void find_mean(const Shared& shared, const u16* source, u32 stride, u32 side, u32 sinks) {
    const u32 row = threadIdx.x / 2;
    float squares = 0.0f;
    if (side == VALUES) {
        UNROLL_8 for (u32 i = 8 * (threadIdx.x % 2); i < stride; i += 16) {
            u32 pairs[4];
            unpack(load<uint4>(source + row * stride + i), pairs);
            UNROLL for (u32 pair : pairs) squares +=
                first_f16(pair) * first_f16(pair) + second_f16(pair) * second_f16(pair);
        }
    }
    squares = warp_sum<1, 2>(squares);
    if (threadIdx.x % 2 == 0)
        shared.weights[row] = row < sinks ? 0.0f : side == KEYS ? 1.0f : 1.0f / (squares + 1e-12f);
    __syncthreads();

    float total = 0.0f;
    UNROLL for (u32 i = lane(); i < PAGE_TOKENS; i += WARP) total += shared.weights[i];
    total = warp_sum(total);
    // A warp takes 16 columns, and a lane 8 of them in every 16th row.
    ROLLED for (u32 first = 16 * uniform_warp(); first < stride; first += 16 * warps()) {
        const u32 column = first + 8 * (lane() % 2);
        float sums[8] = {};
        UNROLL for (u32 n = 0; n < PAGE_TOKENS; n += WARP / 2) {
            u32 pairs[4];
            unpack(load<uint4>(source + (n + lane() / 2) * stride + column), pairs);
            const float weight = shared.weights[n + lane() / 2];
            UNROLL for (u32 i = 0; i < 4; i++) sums[2 * i] += weight * first_f16(pairs[i]),
                sums[2 * i + 1] += weight * second_f16(pairs[i]);
        }
        UNROLL for (float& sum : sums) sum = warp_sum<2>(sum);
        UNROLL for (u32 i = 0; i < 8; i++) {
            if (lane() < 2) shared.mean[column + i] = from_f16(to_f16(sums[i] / total));
        }
    }
    __syncthreads();
}

// `sums[j] += G[first + j][column] * value`
DEVICE void add_column(float (&sums)[BAND], const float* metric, u32 first, u32 column, float value) {
    float entries[BAND];
    UNROLL for (u32 j = 0; j < BAND; j += 4)
        unpack(load<float4>(metric + band_offset(first) + column * BAND + j), entries + j);
    UNROLL for (u32 j = 0; j < BAND; j++) sums[j] += entries[j] * value;
}

DEVICE void load_metric(const Shared& shared, const float* metric, u32 size) {
    __syncthreads();
    for (u32 i = 4 * threadIdx.x; i < band_offset(size); i += 4 * blockDim.x)
        start_copy_16(shared.metric + i, metric + i);
    end_copy_group();
    wait_for_copies<0>();
    __syncthreads();
}

// Multiplies the rows' columns from `start` by their block of G. A warp takes a band of them.
DEVICE void weigh_rows(const Shared& shared, u32 start, u32 size) {
    float* row = shared.rows + lane() * shared.pitch + start;
    const u32 first = BAND * warp();
    float sums[BAND] = {};
    UNROLL_2 for (u32 column = 0; column < first + BAND && first < size; column += 4) {
        float values[4];
        unpack(load<float4>(row + column), values);
        UNROLL for (u32 i = 0; i < 4; i++) add_column(sums, shared.metric, first, column + i, values[i]);
    }
    __syncthreads();
    UNROLL for (u32 j = 0; j < BAND; j += 4) {
        if (first < size) store(row + first + j, pack(sums + j));
    }
    __syncthreads();
}

struct Fit {
    float overlap, energy;  // of the weighed levels: with the weighed row, and with themselves
};

// Chooses one block's levels in order, each the nearest to what the earlier ones leave of the
// weighed row. That is error feedback: the metric's view of each error is made up for later.
template <bool HAS_METRIC>
DEVICE void round_block(const Codec& codec, const Shared& shared, u32 start, u32 size, float inverse_step, Fit& fit) {
    const float* row = shared.rows + lane() * shared.pitch + start;
    i8* levels = shared.levels_from(start) + threadIdx.x;
    float cuts[7], magnitudes[8];
    UNROLL for (u32 i = 0; i < 8; i++) magnitudes[i] = codec.levels[i];
    UNROLL for (u32 i = 0; i < 7; i++) cuts[i] = i < codec.cut_count ? codec.cuts[i] : 3e38f;
    ROLLED for (u32 first = 0; first < size; first += BAND) {
        float sums[BAND] = {}, weighed[BAND];
        if (HAS_METRIC) {
            UNROLL_4 for (u32 column = 0; column < first; column++) {
                add_column(sums, shared.metric, first, column, levels[column * TRIAL_THREADS]);
            }
        }
        UNROLL for (u32 j = 0; j < BAND; j += 4) unpack(load<float4>(row + first + j), weighed + j);
        UNROLL for (u32 j = 0; j < BAND; j++) {
            float entries[BAND] = {};
            entries[j] = 1.0f;
            UNROLL for (u32 k = j / 4 * 4; k < BAND; k += 4) {
                if (HAS_METRIC)
                    unpack(load<float4>(shared.metric + band_offset(first) + (first + j) * BAND + k), entries + k);
            }
            const float target = (weighed[j] * inverse_step - sums[j]) * __fdividef(1.0f, entries[j]),
                        size = fabsf(target);
            const auto between = [&](u32 i) { return size > cuts[i] ? magnitudes[i + 1] : magnitudes[i]; };
            const float magnitude = codec.coding.bits == 6 ? fminf(4.0f * floorf(size / 4.0f) + 2.0f, 126.0f)
                                    : size > cuts[3]       ? (size > cuts[5] ? between(6) : between(4))
                                                           : (size > cuts[1] ? between(2) : between(0));
            const float level = target < 0.0f ? -magnitude : magnitude;
            UNROLL for (u32 k = j; k < (HAS_METRIC ? BAND : j + 1); k++) sums[k] += entries[k] * level;
            levels[(first + j) * TRIAL_THREADS] = i8(level);
            fit.overlap += weighed[j] * sums[j], fit.energy += sums[j] * sums[j];
        }
    }
}

// Writes the codes of one block's columns, from each row's chosen trial. Two threads share a run.
DEVICE void write_codes(const Codec& codec, const i8* levels, const u32* chosen, u8* page, u32 side, u32 first_column,
                        u32 size) {
    const u32 bits = codec.coding.bits, half = threadIdx.x % 2, line = threadIdx.x / 2 % 32, strip = threadIdx.x / 64;
    if (STRIP * strip >= size) return;
    u32 words[2] = {};  // this half's two at four low bits; else its one, and its share of the top bits
    u32 top_pairs = 0;  // at six bits, this half's third
    UNROLL for (u32 i = 0; i < RUN / 2; i++) {
        const u32 index = RUN / 2 * half + i, row = side == KEYS ? line : index,
                  column = STRIP * strip + (side == KEYS ? index : line);
        const float level = chosen[row] == NONE ? 0 : levels[column * TRIAL_THREADS + WARP * chosen[row] + row];
        u32 code = level < 0.0f ? codec.cut_count + 1 : 0;
        UNROLL for (u32 cut = 0; cut < 7; cut++) code += cut < codec.cut_count && fabsf(level) > codec.cuts[cut];
        if (bits == 6) code = u8(i8(level)) >> 2, top_pairs |= code / 16 << high_field(6, i).shift, code %= 16;
        if (low_bits(bits) == 4) words[i / 8] |= code << low_field(4, i).shift;
        else words[0] |= code % 4 << low_field(2, i).shift, words[1] |= code / 4 << high_field(3, index).shift;
    }
    const u32 top_bits = words[1] | from_lane_xor(words[1], 1), first_row = RUN * blockIdx.x,
              column = first_column + STRIP * strip;
    u32* run = (u32*)(page + (side == KEYS ? run_offset(KEYS, bits, first_row + line, column)
                                           : run_offset(VALUES, bits, first_row, column + line)));
    const u32 step = word_step(side);
    if (low_bits(bits) == 4) run[2 * half * step] = words[0], run[(2 * half + 1) * step] = words[1];
    else run[half * step] = words[0];
    if (bits == 3 && half == 0) run[2 * step] = top_bits;
    if (bits == 6) run[(4 + half) * step] = top_pairs;
}

// The last block of a head splits the rows' scales into one unit and a byte each.
DEVICE void share_unit(const Pages& pages, const float* scales, u8* page, u32 head) {
    float own[4];
    unpack(__ldcg((const float4*)scales + lane()), own);
    const float unit = warp_max(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]))) / 255.0f;
    u32 bytes = 0;
    UNROLL for (u32 i = 0; i < 4; i++) bytes |= (unit > 0.0f ? u32(fminf(roundf(own[i] / unit), 255.0f)) : 0) << 8 * i;
    store(page + pages.row_scales(pages.codec.coding, head, 0) + 4 * lane(), bytes);
    if (lane() == 0) store(page + pages.unit(head), unit);
}

KERNEL(seal, Seal) {
    start_next_kernel();
    const Cache& cache = p.cache;
    const u32 side = p.first_side + blockIdx.z, index = blockIdx.y / cache.kv_heads(),
              head = blockIdx.y % cache.kv_heads();
    const Pages pages = cache.pages(side);
    const Codec& codec = pages.codec;
    const u32 stride = pages.stride, first_row = RUN * blockIdx.x;
    const bool is_buffer = p.full.segments == nullptr;
    u8* page = is_buffer ? pages.page(index) : p.full.page(cache, side, index);
    const u8* slot = is_buffer ? cache.spare_slots + u64(index) * cache.slot_bytes() : p.full.slot(cache, index);
    const u16* source = (const u16*)(slot + pages.open_row(head, 0));
    const u32 sinks = !is_buffer && p.full.segment(cache, index).page_index() == 0 ? SINK_TOKENS : 0;
    const Shared shared(stride, p.spilled_rows);
    const u32 own_warp = uniform_warp();
    wait_for_inputs();

    find_mean(shared, source, stride, side, sinks);
    for (u32 i = threadIdx.x; i < stride && first_row == 0; i += blockDim.x)
        store(page + pages.mean(head) + 2 * i, to_f16(shared.mean[i]));
    float* lengths = shared.weights;  // [RUN]: each row's RMS
    ROLLED for (u32 row = own_warp; row < RUN; row += warps()) {
        float *values = shared.rows + row * shared.pitch, squares = 0.0f;
        UNROLL_8 for (u32 first = 0; first < stride; first += WARP) {
            const u32 i = first + lane();
            values[i] =
                first_row + row < sinks ? 0.0f : from_f16(source[(first_row + row) * stride + i]) - shared.mean[i];
            squares += values[i] * values[i];
        }
        codec.rotation.apply(values, stride, false);
        squares = warp_sum(squares);
        if (lane() == 0) lengths[row] = sqrtf(squares / stride);
    }
    __syncthreads();

    // A head that is too wide to keep all its levels is rounded a second time, to write them.
    const float rms = lengths[lane()];
    const bool is_trial = own_warp < TRIALS, is_empty = rms < 1e-12f;
    const float inverse_step = is_trial && !is_empty ? 1.0f / (p.trials[warp()] * rms * codec.gain) : 0.0f;
    u32* chosen = (u32*)shared.weights + RUN;
    float* scales = p.row_scales + (blockIdx.z * gridDim.y + blockIdx.y) * PAGE_TOKENS;
    ROLLED for (u32 pass = 0; pass < 2; pass++) {
        Fit fit = {};
        ROLLED for (u32 start = 0; start < stride; start += METRIC_BLOCK) {
            const u32 size = min(METRIC_BLOCK, stride - start);
            if (pass == 0 || stride > CONSTANT(kept_columns)) {
                if (side == KEYS)
                    load_metric(shared, metric_block(p.factors, blockIdx.y, stride, start / METRIC_BLOCK), size);
                if (side == KEYS && pass == 0) weigh_rows(shared, start, size);
                if (is_trial && side == KEYS) round_block<true>(codec, shared, start, size, inverse_step, fit);
                if (is_trial && side == VALUES) round_block<false>(codec, shared, start, size, inverse_step, fit);
            }
            if (pass == 0) continue;
            __syncthreads();
            write_codes(codec, shared.levels_from(start), chosen, page, side, head * stride + start, size);
            __syncthreads();
        }
        if (pass == 1) break;
        if (!is_trial) {
            // One of the idle warps measures the weighed rows.
            UNROLL_4 for (u32 i = 0; i < stride && warp() == TRIALS; i += 4) {
                const float4 v = load<float4>(shared.rows + lane() * shared.pitch + i);
                fit.energy += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
            }
        }
        shared.sums[threadIdx.x] = fit.overlap, shared.sums[256 + threadIdx.x] = fit.energy;
        __syncthreads();
        if (warp() != TRIALS) continue;
        float best_fit = 0.0f, scale = 0.0f;
        chosen[lane()] = NONE;
        UNROLL for (u32 trial = 0; trial < TRIALS; trial++) {
            const float overlap = shared.sums[WARP * trial + lane()],
                        quality = overlap / sqrtf(shared.sums[256 + WARP * trial + lane()]);
            // This scale keeps the row's projection on itself, so scores stay unbiased.
            if (quality > best_fit && !is_empty)
                best_fit = quality, chosen[lane()] = trial, scale = fit.energy / overlap;
        }
        scales[first_row + lane()] = scale;
    }
    if (is_last_block(p.counters + blockIdx.z * gridDim.y + blockIdx.y, gridDim.x) && warp() == 0)
        share_unit(pages, scales, page, head);
}
