// The CPU's version of `kernels/instructions.cuh`, which says what each function does.
#pragma once
#include <deque>

#include "builtins.hpp"

#define DEVICE inline

#define KERNEL(name, Parameters)                                                                               \
    static void name(const Parameters& p);                                                                     \
    extern "C" __attribute__((visibility("default"))) const char* run_kernel(const emulator::Launch& launch) { \
        if (launch.parameter_bytes != sizeof(Parameters)) return "its parameters have another size";           \
        return emulator::run_grid(launch, [](const void* p) { run_thread(name, *(const Parameters*)p); });     \
    }                                                                                                          \
    static void name(const Parameters& p)

// A constant that the compiler found no use for is missing from the PTX.
#define CONSTANT(name)                                                                                 \
    ([] {                                                                                              \
        static u32 value, launch;                                                                      \
        if (launch != emulator::launch_count) value = look_up(#name), launch = emulator::launch_count; \
        return value;                                                                                  \
    }())

#define DIVIDED(value, name) (u32(value) / CONSTANT(name))

__attribute__((noinline)) static u32 look_up(const char* name) {
    const auto found = emulator::current->constants->find(name);
    return found == emulator::current->constants->end() ? 0 : found->second;
}

struct Copy {
    void* to;
    const void* from;
};

struct ThreadState {
    bool has_waited_for_inputs;
    // Copies land only when they are waited for, so a missing wait shows too.
    std::deque<std::vector<Copy>> copy_groups;
    std::vector<Copy> open_copies;
};

static inline ThreadState& this_thread() {
    static ThreadState states[emulator::MAX_THREADS];
    return states[threadIdx.x];
}

template <class Kernel, class Given> static void run_thread(Kernel kernel, const Given& parameters) {
    ThreadState& state = this_thread();
    state.has_waited_for_inputs = false, state.copy_groups.clear(), state.open_copies.clear();
    kernel(parameters);
    if (!state.has_waited_for_inputs) emulator::failure = "a thread ended without wait_for_inputs";
}

static inline u8* shared_memory() { return emulator::current->shared; }
static inline u32 shared_address(const void* pointer) { return (const u8*)pointer - shared_memory(); }
static inline const void* at_shared_address(u32 address) { return shared_memory() + address; }
static inline void wait_for_inputs() { this_thread().has_waited_for_inputs = true; }
inline void start_next_kernel() {}
static inline void barrier_wait(u32 barrier, u32 threads) { emulator::meet(barrier, threads, true); }
static inline void barrier_arrive(u32 barrier, u32 threads) { emulator::meet(barrier, threads, false); }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (u32 i = 0; i < 4; i++) {
        const u32 nibble = selector >> 4 * i & 15, byte = (low | u64(high) << 32) >> 8 * (nibble % 8) & 255;
        result |= (nibble < 8 ? byte : byte < 128 ? 0 : 255) << 8 * i;
    }
    return result;
}

inline u32 dot_bytes(u32 a, u32 b, u32 sum) {
    for (u32 shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}

inline u32 mask_and_merge(u32 bits, u32 mask, u32 rest) { return (bits & mask) | rest; }
inline float from_f16(u16 bits) { return bits_as<_Float16>(bits); }
inline u32 small_f16_pair(float first, float second) {
    return bits_as<u16>(_Float16(first)) | u32(bits_as<u16>(_Float16(second))) << 16;
}

inline u32 f16_pair(float first, float second) {
    const auto saturate = [](float value) {
        return value > 65504.0f ? 65504.0f : value < -65504.0f ? -65504.0f : value;
    };
    return small_f16_pair(saturate(first), saturate(second));
}

inline u32 bf16_pair(float first, float second) {
    const auto round = [](float value) {
        const u32 bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(first) | round(second) << 16;
}

inline u32 pair_multiply_add(u32 a, u32 b, u32 c) {
    const auto half = [&](u32 shift) { return from_f16(a >> shift) * from_f16(b >> shift) + from_f16(c >> shift); };
    return small_f16_pair(half(0), half(16));
}

inline u32 pair_multiply(u32 a, u32 b) { return pair_multiply_add(a, b, 0); }
inline u32 pair_repeat(u32 pair, u32 which) { return (pair >> 16 * which & 0xffff) * 0x10001; }
inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }

inline uint4 stream_16(const void* from) { return *(const uint4*)from; }
inline uint2 stream_8(const void* from) { return *(const uint2*)from; }
inline u32 stream_4(const void* from) { return *(const u32*)from; }
inline u32 stream_2(const void* from) { return *(const u16*)from; }
inline const u8* as_base(const u8* address) { return address; }

inline void prefetch_line(const void* from) { (void)*(const volatile u8*)from; }

static inline void prefetch_range(const void* from, u32 bytes) {
    if ((u64(from) | bytes) % 16 != 0) emulator::failure = "a prefetch is misaligned";
    prefetch_line(from), prefetch_line((const u8*)from + bytes - 1);
}

static inline void start_copy_16(void* to, const void* from) {
    memset(to, 0xff, 16);
    this_thread().open_copies.push_back({to, from});
}

static inline void end_copy_group() {
    this_thread().copy_groups.push_back(this_thread().open_copies);
    this_thread().open_copies.clear();
}

template <int PENDING> static void wait_for_copies() {
    for (auto& groups = this_thread().copy_groups; groups.size() > PENDING; groups.pop_front()) {
        for (const Copy& copy : groups.front()) *(uint4*)copy.to = *(const uint4*)copy.from;
    }
}

template <bool BF16> inline float widen(u16 bits) { return BF16 ? __uint_as_float(u32(bits) << 16) : from_f16(bits); }

// `sums += A * B` for a warp's `[16][WIDTH]` sums, with `b(k, column)` giving B.
template <int WIDTH, bool BF16, class Operands, class B> static void warp_product(Operands** lanes, B b) {
    float left[16][16], right[16][WIDTH], product[16][WIDTH] = {};
    for (u32 lane = 0; lane < 32; lane++) {
        const uint4 a = lanes[lane]->a;
        const u32 pairs[4] = {a.x, a.y, a.z, a.w};
        for (u32 i = 0; i < 8; i++)
            left[lane / 4 + 8 * (i / 2 % 2)][2 * (lane % 4) + 8 * (i / 4) + i % 2] =
                widen<BF16>(pairs[i / 2] >> 16 * (i % 2));
    }
    for (u32 column = 0; column < WIDTH; column++) {
        for (u32 k = 0; k < 16; k++) right[k][column] = widen<BF16>(b(k, column));
    }
    for (u32 row = 0; row < 16; row++) {
        for (u32 k = 0; k < 16; k++) {
            for (u32 column = 0; column < WIDTH; column++) product[row][column] += left[row][k] * right[k][column];
        }
    }
    for (u32 lane = 0; lane < 32; lane++) {
        for (u32 i = 0; i < WIDTH / 2; i++)
            lanes[lane]->sums[i] += product[lane / 4 + 8 * (i / 2 % 2)][8 * (i / 4) + 2 * (lane % 4) + i % 2];
    }
}

template <bool BF16> __attribute__((noinline)) static void mma(float* sums, uint4 a, u32 b0, u32 b1) {
    struct Operands {
        float* sums;
        uint4 a;
        u32 b[2];
    } own = {sums, a, {b0, b1}};
    emulator::in_warp(own, [](Operands** lanes) {
        warp_product<8, BF16>(
            lanes, [&](u32 k, u32 column) { return lanes[4 * column + k % 8 / 2]->b[k / 8] >> 16 * (k % 2); });
    });
}

static inline void mma_f16(float* sums, uint4 a, u32 b0, u32 b1) { mma<false>(sums, a, b0, b1); }
static inline void mma_bf16(float* sums, uint4 a, u32 b0, u32 b1) { mma<true>(sums, a, b0, b1); }

__attribute__((noinline)) static void mma_tf32(float* sums, uint4 a, u32 b0, u32 b1) {
    const auto cut = [](u32 bits) { return __uint_as_float(bits & 0xffffe000); };
    struct Operands {
        float *sums, a[2][2], b[2];
    } own = {sums, {{cut(a.x), cut(a.y)}, {cut(a.z), cut(a.w)}}, {cut(b0), cut(b1)}};
    emulator::in_warp(own, [](Operands** lanes) {
        for (u32 i = 0; i < 128; i++) {
            const u32 lane = i / 4, column = 2 * (lane % 4) + i % 2;
            float sum = 0.0f;
            for (u32 k = 0; k < 8; k++)
                sum += lanes[lane / 4 * 4 + k % 4]->a[k / 4][i / 2 % 2] * lanes[4 * column + k % 4]->b[k / 4];
            lanes[lane]->sums[i % 4] += sum;
        }
    });
}

// The same as `warp_product` in signed bytes, with `b(word, column)` giving four rows of B.
template <int WIDTH, class Operands, class B> static void warp_byte_product(Operands** lanes, B b) {
    u32 left[16][8], right[WIDTH][8];
    for (u32 lane = 0; lane < 32; lane++) {
        const uint4 a = lanes[lane]->a;
        const u32 words[4] = {a.x, a.y, a.z, a.w};
        for (u32 i = 0; i < 4; i++) left[lane / 4 + 8 * (i % 2)][lane % 4 + 4 * (i / 2)] = words[i];
    }
    for (u32 i = 0; i < 8 * WIDTH; i++) right[i / 8][i % 8] = b(i % 8, i / 8);
    for (u32 lane = 0; lane < 32; lane++) {
        for (u32 i = 0; i < WIDTH / 2; i++) {
            const i8* row = (const i8*)left[lane / 4 + 8 * (i / 2 % 2)];
            const i8* column = (const i8*)right[8 * (i / 4) + 2 * (lane % 4) + i % 2];
            int sum = 0;
            for (u32 k = 0; k < 32; k++) sum += row[k] * column[k];
            lanes[lane]->sums[i] += sum;
        }
    }
}

__attribute__((noinline)) static void mma_bytes(u32* sums, uint4 a, u32 b0, u32 b1) {
    struct Operands {
        u32* sums;
        uint4 a;
        u32 b[2];
    } own = {sums, a, {b0, b1}};
    emulator::in_warp(own, [](Operands** lanes) {
        warp_byte_product<8>(lanes, [&](u32 word, u32 column) { return lanes[4 * column + word % 4]->b[word / 4]; });
    });
}

static inline u32 transpose_pairs(u32 pair) {
    struct Operands {
        u32 given, taken;
    } own = {pair, 0};
    emulator::in_warp(own, [](Operands** lanes) {
        for (u32 lane = 0; lane < 32; lane++) {
            const auto entry = [&](u32 row) {
                return lanes[4 * row + lane / 8]->given >> 16 * (lane / 4 % 2) & 0xffff;
            };
            lanes[lane]->taken = entry(2 * (lane % 4)) | entry(2 * (lane % 4) + 1) << 16;
        }
    });
    return own.taken;
}

static inline uint4 load_matrices(const void* row) {
    struct Operands {
        const u32* row;
        u32 pairs[4];
    } own = {(const u32*)row};
    emulator::in_warp(own, [](Operands** lanes) {
        for (u32 i = 0; i < 128; i++) lanes[i % 32]->pairs[i / 32] = lanes[i / 4]->row[i % 4];
    });
    return {own.pairs[0], own.pairs[1], own.pairs[2], own.pairs[3]};
}

inline float saturated_multiply_add(float a, float b, float c) {
    const float sum = fmaf(a, b, c);
    return sum > 1.0f ? 1.0f : sum > 0.0f ? sum : 0.0f;
}

inline float fast_reciprocal(float x) { return 1.0f / x; }

// Here the product is complete when it returns.
template <int WIDTH, bool ADD, bool BF16>
__attribute__((noinline)) static void wgmma(float* sums, uint4 a, const u8* panel, u32 step) {
    if (!ADD) memset(sums, 0, sizeof(float) * WIDTH / 2);
    struct Operands {
        float* sums;
        uint4 a;
    } own = {sums, a};
    emulator::in_warp(own, [&](Operands** lanes) {
        warp_product<WIDTH, BF16>(lanes, [&](u32 k, u32 column) {
            return *(const u16*)(panel + 16 * ((2 * step + k / 8) * WIDTH + column) + 2 * (k % 8));
        });
    });
}

template <int WIDTH, bool ADD>
__attribute__((noinline)) static void wgmma_bytes(u32* sums, uint4 a, const u8* panel, u32 step) {
    if (!ADD) memset(sums, 0, sizeof(u32) * WIDTH / 2);
    struct Operands {
        u32* sums;
        uint4 a;
    } own = {sums, a};
    emulator::in_warp(own, [&](Operands** lanes) {
        warp_byte_product<WIDTH>(lanes, [&](u32 word, u32 column) {
            return ((const u32*)panel)[4 * ((2 * step + word / 4) * WIDTH + column) + word % 4];
        });
    });
}

// A lane's share of A, where that is a panel.
static inline uint4 rows_in_panel(const u8* rows, u32 step) {
    const u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
    const auto word = [&](u32 i) {
        return ((const u32*)rows)[4 * ((2 * step + i / 2) * 64 + row + i % 2 * 8) + lane % 4];
    };
    return {word(0), word(1), word(2), word(3)};
}

template <int WIDTH, bool ADD> static void wgmma_panels(float* sums, const u8* rows, const u8* panel, u32 step) {
    wgmma<WIDTH, ADD, false>(sums, rows_in_panel(rows, step), panel, step);
}

template <bool ADD> static void wgmma_byte_panels(u32* sums, const u8* rows, const u8* panel, u32 step) {
    wgmma_bytes<32, ADD>(sums, rows_in_panel(rows, step), panel, step);
}

struct Signal {
    u16 count, raised;
    u32 phase;
};

inline void prepare_signal(u64* signal, u32 count) { *(Signal*)signal = {u16(count), 0, 0}; }

inline void raise_signal(u64* word, u32 times = 1) {
    Signal& signal = *(Signal*)word;
    if ((signal.raised += times) == signal.count) signal.raised = 0, signal.phase++;
}

static inline void wait_for_signal(u64* signal, u32 phase) {
    for (u32 tries = 0; ((Signal*)signal)->phase % 2 == phase % 2; tries++) emulator::step_aside(tries);
}

// It lands at once, and so shows if it is started too early.
inline void start_bulk_copy(void* to, const void* from, u32 bytes, u64* signal) {
    memcpy(to, from, bytes), raise_signal(signal);
}

inline void start_bulk_stream(void* to, const void* from, u32 bytes, u64* signal) {
    start_bulk_copy(to, from, bytes, signal);
}

inline void wgmma_fence() {}
inline void wgmma_end_group() {}
template <int PENDING> inline void wgmma_wait() { __syncwarp(); }
inline void wgmma_publish() {}
template <class T> inline void pin(T&) {}
template <int COUNT> inline void lower_registers() {}
template <int COUNT> inline void raise_registers() {}
