// How `factor.cu` hands the key metric to `seal.cu`.
#pragma once
#include <cache/pages.cuh>

// Wider heads get a block-diagonal metric, with blocks of this size.
constexpr u32 METRIC_BLOCK = 128;
constexpr u32 BAND = 16;

// Where the band of rows from `first` starts in a block of the lower-triangular `G`. A band is
// `[the columns up to its last row][BAND rows]`.
DEVICE constexpr u32 band_offset(u32 first) { return first * (first + BAND) / 2; }

template <class T> DEVICE T* metric_block(T* factors, u32 head_index, u32 stride, u32 block) {
    return factors + (u64(head_index) * divide_up(stride, METRIC_BLOCK) + block) * band_offset(METRIC_BLOCK);
}
