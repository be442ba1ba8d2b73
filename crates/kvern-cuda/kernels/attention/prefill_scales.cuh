// The scales and means that prefill folds into a page's levels, as f16.
#pragma once
#include <attention/prefill_inputs.cuh>

// The neighbouring warps that prepare them together.
constexpr u32 PRODUCERS = 4;
// A scale and a mean are each held to this, so that their sum is finite.
constexpr float HALF_F16_MAX = 32752.0f;

DEVICE u32 producer() { return warp() % PRODUCERS; }

// Rotated means in shared memory: f16 `[sides][MEAN_PAGES][stride]`, for keys in paired order.
struct Means {
    u16* start;
    u32 stride;

    DEVICE u16* of_page(u32 side, u32 page_index) const {
        return start + (side * MEAN_PAGES + page_index % MEAN_PAGES) * stride;
    }

    // The producers together take the pages from `first`, a multiple of `MEAN_PAGES`, that lie in `[lowest, end)`.
    DEVICE void fill(const Cache& cache, const Segment& segment, u32 kv_head, u32 side, u32 first, u32 lowest, u32 end,
                     float* scratch) const {
        constexpr u32 OWN = MEAN_PAGES / PRODUCERS;
        const Pages pages = cache.pages(side);
        const u16* centre = centre_key(cache, segment, kv_head);
        first += OWN * producer();
        __syncwarp();
        ROLLED for (u32 column = 4 * lane(); column < stride; column += CHUNK) {
            const uint2 less = side == KEYS ? load<uint2>(centre + column) : uint2{};
            UNROLL for (u32 n = 0; n < OWN; n++) {
                const u32 page = cache.page_table(segment)[min(max(first + n, lowest), end - 1)];
                const uint2 mean = load<uint2>(pages.page(page) + pages.mean(kv_head) + 2 * column);
                store(scratch + n * stride + column,
                      float4{first_f16(mean.x) - first_f16(less.x), second_f16(mean.x) - second_f16(less.x),
                             first_f16(mean.y) - first_f16(less.y), second_f16(mean.y) - second_f16(less.y)});
            }
        }
        pages.codec.rotation.apply(scratch, OWN * stride, false);
        UNROLL_4 for (u32 i = lane(); i < OWN * stride; i += WARP) {
            of_page(side, first)[side == KEYS ? paired_order(i) : i] = to_f16(clamp(scratch[i], HALF_F16_MAX));
        }
    }
};

// The scales of two rows, as they are stored.
struct RowScales {
    u32 stored[2];
    float unit;

    DEVICE void fetch(const Pages& pages, Coding coding, const u8* page, u32 head, u32 column, u32 row, u32 distance) {
        const u8* scales = page + pages.row_scales(coding, head, column);
        UNROLL for (u32 i = 0; i < 2; i++) stored[i] =
            coding.family == SEALED ? scales[row + i * distance] : load<u16>(scales + 2 * (row + i * distance));
        unit = coding.family == SEALED ? load<float>(page + pages.unit(head)) : pages.codec.gain;
    }

    DEVICE u32 pair(const Pages& pages, Coding coding) const {
        const auto scale = [&](u32 i) {
            const float whole =
                (coding.family == SEALED ? float(stored[i]) : from_f16(stored[i])) * (unit * pages.codec.peak);
            return coding.family == SEALED ? fminf(whole, HALF_F16_MAX) : clamp(whole, F16_MAX);
        };
        return small_f16_pair(scale(0), scale(1));
    }
};
