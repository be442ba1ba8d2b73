// The types and functions that CUDA C++ has built in.
#pragma once
#include <cmath>
#include <cstring>

#include "threads.hpp"

// With the alignment that the card insists on, which `-fsanitize=alignment` checks.
struct alignas(8) uint2 {
    u32 x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

template <class To, class From> inline To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline u32 min(u32 a, u32 b) { return a < b ? a : b; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline u32 __float_as_uint(float value) { return bits_as<u32>(value); }
inline float __uint_as_float(u32 bits) { return bits_as<float>(bits); }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline u32 __popc(u32 bits) { return __builtin_popcount(bits); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (low | u64(high) << 32) >> shift % 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
inline void sincospif(float turns, float* sine, float* cosine) {
    *sine = sin(M_PI * turns), *cosine = cos(M_PI * turns);
}
template <class T> inline T __ldg(const T* from) { return *from; }
template <class T> inline T __ldcg(const T* from) { return *from; }

inline void atomicAdd(float* to, float value) { *to += value; }
inline u32 atomicAdd(u32* to, u32 value) { return (*to += value) - value; }
inline void atomicMax(u32* to, u32 value) { *to = max(*to, value); }
inline void atomicAnd(u32* to, u32 bits) { *to &= bits; }
inline void atomicOr(u32* to, u32 bits) { *to |= bits; }

inline u32 atomicInc(u32* counter, u32 last) {
    const u32 old = *counter;
    *counter = old >= last ? 0 : old + 1;
    return old;
}

inline void __threadfence() {}
static inline void __syncthreads() { emulator::meet(0, 0, true); }

static inline bool __syncthreads_or(bool vote) {
    emulator::meet(0, 0, true, vote);
    return emulator::barrier_result;
}

static inline void __syncwarp() {
    char nothing;
    emulator::in_warp(nothing, [](char**) {});
}

template <class T> static T __shfl_sync(u32, T value, u32 source) {
    struct Operands {
        T given, taken;
        u32 source;
    } own = {value, value, source % 32};
    emulator::in_warp(own, [](Operands** lanes) {
        for (u32 lane = 0; lane < 32; lane++) lanes[lane]->taken = lanes[lanes[lane]->source]->given;
    });
    return own.taken;
}

template <class T> static T __shfl_xor_sync(u32 mask, T value, u32 distance) {
    return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

template <class Join> static u32 over_warp(u32 value, Join join) {
    emulator::in_warp(value, [&](u32** lanes) {
        u32 joined = 0;
        for (u32 lane = 0; lane < 32; lane++) joined = join(joined, *lanes[lane]);
        for (u32 lane = 0; lane < 32; lane++) *lanes[lane] = joined;
    });
    return value;
}

static inline u32 __ballot_sync(u32, bool vote) {
    return over_warp(u32(vote) << threadIdx.x % 32, [](u32 a, u32 b) { return a | b; });
}
static inline bool __any_sync(u32 mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
static inline u32 __reduce_or_sync(u32, u32 value) {
    return over_warp(value, [](u32 a, u32 b) { return a | b; });
}
static inline u32 __reduce_add_sync(u32, u32 value) {
    return over_warp(value, [](u32 a, u32 b) { return a + b; });
}
static inline u32 __reduce_max_sync(u32, u32 value) { return over_warp(value, max); }
static inline u32 __reduce_min_sync(u32 mask, u32 value) { return ~__reduce_max_sync(mask, ~value); }
