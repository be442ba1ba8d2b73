// What every kernel uses.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#include <generated.cuh>
#include <instructions.cuh>

#define UNROLL _Pragma("unroll")
#define UNROLL_2 _Pragma("unroll 2")
#define UNROLL_4 _Pragma("unroll 4")
#define UNROLL_8 _Pragma("unroll 8")
#define ROLLED _Pragma("unroll 1")

#define REMAINDER(value, name) ((value) - DIVIDED(value, name) * CONSTANT(name))

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 NONE = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float F16_MAX = 65504.0f;
constexpr float LEAST_F16 = 0x1p-24f;
constexpr u32 F16_ONES = 0x3c003c00;
constexpr u32 F16_SIGNS = 0x80008000;

DEVICE u32 lane() { return threadIdx.x % WARP; }
DEVICE u32 warp() { return threadIdx.x / WARP; }
// The same, in a way that shows the compiler that branches on it keep a warp together.
DEVICE u32 uniform_warp() { return __shfl_sync(ALL_LANES, warp(), 0); }
DEVICE u32 warps() { return blockDim.x / WARP; }
// The `g` and the `c` of the tensor cores' layouts.
DEVICE u32 quad() { return lane() / 4; }
DEVICE u32 in_quad() { return lane() % 4; }

// Whether `first + lane() < count`, in a form that the compiler can settle for a whole warp.
DEVICE bool is_among(u32 first, u32 count) {
    return first + WARP <= count || (first < count && first + lane() < count);
}

DEVICE u32 divide_up(u32 count, u32 size) { return (count + size - 1) / size; }
DEVICE float clamp(float value, float bound) { return fminf(fmaxf(value, -bound), bound); }

template <class T> DEVICE T from_lane_xor(T value, u32 distance) { return __shfl_xor_sync(ALL_LANES, value, distance); }

// Over the lanes that differ only in the bits from `NEAREST` up to, but not including, `END`.
template <u32 NEAREST = 1, u32 END = WARP> DEVICE float warp_sum(float value) {
    UNROLL for (u32 distance = NEAREST; distance < END; distance *= 2) { value += from_lane_xor(value, distance); }
    return value;
}

template <u32 NEAREST = 1, u32 END = WARP> DEVICE float warp_max(float value) {
    UNROLL for (u32 distance = NEAREST; distance < END; distance *= 2) {
        value = fmaxf(value, from_lane_xor(value, distance));
    }
    return value;
}

// The sum over `COUNT` lanes, `STEP` apart, of their `shares[lane / STEP % COUNT]`. At each step a lane
// gives away half of what it has left, so a sum costs one shuffle and not five.
template <u32 COUNT, u32 STEP = 1> DEVICE float gather_sums(float* shares) {
    if constexpr (COUNT == 1) {
        return shares[0];
    } else {
        const bool is_upper = lane() & COUNT / 2 * STEP;
        UNROLL for (u32 i = 0; i < COUNT / 2; i++) {
            const float lower = shares[i], upper = shares[COUNT / 2 + i];
            shares[i] = (is_upper ? upper : lower) + from_lane_xor(is_upper ? lower : upper, COUNT / 2 * STEP);
        }
        return gather_sums<COUNT / 2, STEP>(shares);
    }
}

// Over a block, through 32 values of shared memory that nothing else is using.
DEVICE float block_sum(float value, float* shared) {
    value = warp_sum(value);
    if (lane() == 0) shared[warp()] = value;
    __syncthreads();
    return warp_sum(lane() < warps() ? shared[lane()] : 0.0f);
}

DEVICE float block_max(float magnitude, float* shared) {
    magnitude = warp_max(magnitude);
    if (lane() == 0) shared[warp()] = magnitude;
    __syncthreads();
    return warp_max(lane() < warps() ? shared[lane()] : 0.0f);
}

// Whether this is the last of `blocks` blocks to get here. It then sees what the others wrote, if
// it reads past the L1 cache. The counter is left at 0 for the next kernel.
DEVICE bool is_last_block(u32* counter, u32 blocks) {
    __threadfence();
    __syncthreads();
    const bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1);
    __threadfence();
    return is_last;
}

DEVICE u16 to_f16(float value) { return f16_pair(value, 0.0f); }
DEVICE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }
DEVICE float first_f16(u32 pair) { return from_f16(pair); }
DEVICE float second_f16(u32 pair) { return from_f16(pair >> 16); }
DEVICE u32 bf16_to_f16_pair(u32 pair) { return f16_pair(from_bf16(pair), from_bf16(pair >> 16)); }

// An integer below 1,024 in the low bits of this f16 is added to it exactly.
constexpr u32 F16_1024S = 0x64006400;

template <class T> DEVICE T load(const void* from) { return *(const T*)from; }
template <class T> DEVICE void store(void* to, T value) { *(T*)to = value; }

DEVICE void unpack(uint4 from, u32* to) { to[0] = from.x, to[1] = from.y, to[2] = from.z, to[3] = from.w; }
DEVICE void unpack(float4 from, float* to) { to[0] = from.x, to[1] = from.y, to[2] = from.z, to[3] = from.w; }
DEVICE uint4 pack(const u32* from) { return {from[0], from[1], from[2], from[3]}; }
DEVICE float4 pack(const float* from) { return {from[0], from[1], from[2], from[3]}; }
