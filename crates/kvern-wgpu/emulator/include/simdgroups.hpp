// What Metal's threads do together: barriers, operations over a SIMD-group, and its 8 x 8 matrices.
#pragma once
#include "functions.hpp"
#include "runtime.hpp"

namespace metal {

enum class mem_flags { mem_device, mem_threadgroup };

INLINE void threadgroup_barrier(mem_flags) { meet_threadgroup(); }

INLINE void simdgroup_barrier(mem_flags) {
    char nothing;
    meet_simdgroup(&nothing, [](void**, unsigned) {});
}

#define OVER_SIMDGROUP(name, joined)                                               \
    template <class T> __attribute__((noinline)) T name(T value) {                 \
        meet_simdgroup(&value, [](void** lanes, unsigned width) {                  \
            T all = *(T*)lanes[0];                                                 \
            for (unsigned lane = 1; lane < width; lane++) {                        \
                const T next = *(T*)lanes[lane];                                   \
                all = joined;                                                      \
            }                                                                      \
            for (unsigned lane = 0; lane < width; lane++) *(T*)lanes[lane] = all; \
        });                                                                        \
        return value;                                                              \
    }
OVER_SIMDGROUP(simd_sum, all + next)
OVER_SIMDGROUP(simd_max, max(all, next))
OVER_SIMDGROUP(simd_any, all || next)

template <class T> __attribute__((noinline)) T simd_shuffle_xor(T value, uint mask) {
    struct Operands {
        T given, taken;
        uint mask;
    } own = {value, value, mask};
    meet_simdgroup(&own, [](void** all, unsigned width) {
        Operands** lanes = (Operands**)all;
        for (unsigned lane = 0; lane < width; lane++) lanes[lane]->taken = lanes[lane ^ lanes[lane]->mask]->given;
    });
    return own.taken;
}

// Element e, by rows, is lane e % width's share number e / width.
template <class T> struct simdgroup_matrix {
    T shares[2];
};
using simdgroup_half8x8 = simdgroup_matrix<half>;
using simdgroup_float8x8 = simdgroup_matrix<float>;

// Calls `visit` with the index of each of this lane's shares, and where it lies in memory.
template <class Visit> INLINE void each_share(unsigned long stride, bool is_transposed, Visit visit) {
    const ThreadPlace place = thread_place();
    for (unsigned element = place.thread % place.lanes; element < 64; element += place.lanes) {
        const unsigned row = element / 8, column = element % 8;
        visit(element / place.lanes, is_transposed ? column * stride + row : row * stride + column);
    }
}

template <class T>
__attribute__((noinline)) void simdgroup_load(simdgroup_matrix<T>& m, const T* from, unsigned long stride,
                                              int /* origin */ = 0, bool is_transposed = false) {
    each_share(stride, is_transposed, [&](unsigned share, unsigned long at) { m.shares[share] = from[at]; });
}

template <class T>
__attribute__((noinline)) void simdgroup_store(simdgroup_matrix<T> m, T* to, unsigned long stride,
                                               int /* origin */ = 0, bool is_transposed = false) {
    each_share(stride, is_transposed, [&](unsigned share, unsigned long at) { to[at] = m.shares[share]; });
}

__attribute__((noinline)) inline void simdgroup_multiply_accumulate(simdgroup_float8x8& result, simdgroup_half8x8 left,
                                                                    simdgroup_half8x8 right, simdgroup_float8x8 sum) {
    struct Operands {
        simdgroup_half8x8 left, right;
        simdgroup_float8x8 sum;
    } own = {left, right, sum};
    meet_simdgroup(&own, [](void** all, unsigned width) {
        Operands** lanes = (Operands**)all;
        float a[64];
        Native<float, 8> b[8], products[8] = {};
        for (unsigned e = 0; e < 64; e++) {
            a[e] = lanes[e & (width - 1)]->left.shares[e >= width];
            b[e / 8][e % 8] = lanes[e & (width - 1)]->right.shares[e >= width];
        }
        for (unsigned e = 0; e < 64; e++) products[e / 8] += a[e] * b[e % 8];
        for (unsigned e = 0; e < 64; e++) lanes[e & (width - 1)]->sum.shares[e >= width] += products[e / 8][e % 8];
    });
    result = own.sum;
}

}  // namespace metal

// A kernel's arguments, by their attributes.
struct Arguments {
    void* const* buffers;
    ThreadPlace place = thread_place();

    struct Buffer {
        void* start;
        template <class T> operator T&() const { return *(T*)start; }
    };

    Buffer buffer(int slot) const { return {buffers[slot]}; }
    unsigned thread_index_in_threadgroup() const { return place.thread; }
    unsigned thread_index_in_simdgroup() const { return place.thread % place.lanes; }
    unsigned simdgroup_index_in_threadgroup() const { return place.thread / place.lanes; }
    unsigned simdgroups_per_threadgroup() const { return (place.threads + place.lanes - 1) / place.lanes; }
    unsigned threads_per_simdgroup() const { return place.lanes; }
    metal::uint3 threadgroup_position_in_grid() const { return {place.group[0], place.group[1], place.group[2]}; }
    metal::uint3 threadgroups_per_grid() const { return {place.groups[0], place.groups[1], place.groups[2]}; }
    metal::uint3 thread_position_in_grid() const {
        return {place.group[0] * place.threads + place.thread, place.group[1], place.group[2]};
    }
};
