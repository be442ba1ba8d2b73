// The PTX instructions that kernels use, one function each. The emulator has its own version of
// this file and of no other.
#pragma once

#define DEVICE __device__ __forceinline__
#define HOPPER (__CUDA_ARCH__ == 900)

// A module's one entry point, whose parameters are `p`.
#define KERNEL(name, Parameters) extern "C" __global__ void name(const __grid_constant__ Parameters p)

// A number that the host writes into the PTX as it loads it. The driver's compiler then drops the
// branches that are not taken, so one module serves every type at the speed of a template.
#define CONSTANT(name)                                          \
    ([] {                                                       \
        u32 value;                                              \
        asm("mov.u32 %0, 1; // constant " #name : "=r"(value)); \
        return value;                                           \
    }())

// A value divided by such a number. The host replaces the instruction by quicker ones.
#define DIVIDED(value, name)                                                           \
    ([](u32 dividend) {                                                                \
        u32 quotient;                                                                  \
        asm("div.u32 %0, %1, 1; // constant " #name : "=r"(quotient) : "r"(dividend)); \
        return quotient;                                                               \
    }(value))

DEVICE u8* shared_memory() {
    extern __shared__ __align__(128) u8 memory[];
    return memory;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE const void* at_shared_address(u32 address) { return __cvta_shared_to_generic(address); }

// ---- Order between kernels

// Returns once the kernel before this one has finished. Until then a kernel may read only what no
// kernel writes: weights, constants and the batch's tables. Every kernel must call it.
DEVICE void wait_for_inputs() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, and run up to its own `wait_for_inputs`.
DEVICE void start_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Order between warps

// Waits until `threads` threads have arrived or are waiting at a numbered barrier.
DEVICE void barrier_wait(u32 barrier, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(u32 barrier, u32 threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A *signal* is a word of shared memory that goes through phases, each of which ends when it has been
// raised `count` times. A barrier of the block must come between this and its first use.
DEVICE void prepare_signal(u64* signal, u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(signal)), "r"(count) : "memory");
#if HOPPER
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

DEVICE void raise_signal(u64* signal) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(signal)) : "memory");
}

// Only Hopper can wait in hardware. Elsewhere a warp naps between tries, to leave its turns to the others.
#if HOPPER
#define TRY_SIGNAL "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
#else
#define TRY_SIGNAL "mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1; @!done nanosleep.u32 20;"
#endif

// Waits for the end of a phase, counted from 0. It must be the present phase or the last.
DEVICE void wait_for_signal(u64* signal, u32 phase) {
    asm volatile("{ .reg .pred done; AGAIN: " TRY_SIGNAL " @!done bra AGAIN; }" ::"r"(shared_address(signal)),
                 "r"(phase % 2)
                 : "memory");
}

// ---- Numbers. A `pair` is two 16-bit floats in a word, the first in the low half.

// Byte `i` of the result is byte `selector`'s nibble `i` of `high:low`. Bit 3 of a nibble gives
// that byte's sign in all eight bits.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

// `sum` plus the products of four unsigned bytes.
DEVICE u32 dot_bytes(u32 a, u32 b, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// `bits & mask | rest`, which the compiler would otherwise make two instructions.
DEVICE u32 mask_and_merge(u32 bits, u32 mask, u32 rest) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

// Rounds to f16, saturating. NaN stays NaN.
DEVICE u32 f16_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// For values that are known to be in range.
DEVICE u32 small_f16_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE u32 bf16_pair(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE u32 pair_multiply(u32 a, u32 b) {
    u32 result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE u32 pair_multiply_add(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Half `which` of a pair, twice.
DEVICE u32 pair_repeat(u32 pair, u32 which) {
    u32 result;
    if (which == 0) {
        asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
    } else {
        asm("{ .reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
    }
    return result;
}

DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// ---- Memory

// Keeps the compiler from taking an address apart. It would otherwise work each nearby one out anew, in
// 64 bits, where an offset in the instruction does.
DEVICE const u8* as_base(const u8* address) {
    asm("" : "+l"(address));
    return address;
}

// Loads of data that the L1 cache need not keep. They stay where they are written, so that a kernel
// can issue them well before it needs them.
#define STREAM "ld.global.L1::no_allocate"

DEVICE uint4 stream_16(const void* from) {
    uint4 v;
    asm volatile(STREAM ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    return v;
}

DEVICE uint2 stream_8(const void* from) {
    uint2 v;
    asm volatile(STREAM ".v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
    return v;
}

DEVICE u32 stream_4(const void* from) {
    u32 v;
    asm volatile(STREAM ".u32 %0, [%1];" : "=r"(v) : "l"(from));
    return v;
}

DEVICE u32 stream_2(const void* from) {
    u32 v;
    asm volatile(STREAM ".u16 %0, [%1];" : "=r"(v) : "l"(from));
    return v;
}

// Asks for the 128-byte line around an address to be brought into the L2 cache.
DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Asks for a range to be brought into the L2 cache, from one thread. Both ends are multiples of 16.
DEVICE void prefetch_range(const void* from, u32 bytes) {
#if HOPPER
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
    for (u32 offset = 0; offset < bytes; offset += 128) prefetch_line((const u8*)from + offset);
#endif
}

// Starts to copy 16 bytes from global to shared memory. It takes no hint for the L2 cache, with
// which the compiler of CUDA 13.0 can emit an illegal instruction.
DEVICE void start_copy_16(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `PENDING` of this thread's groups of copies are unfinished.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Tensor cores. With `g = lane / 4` and `c = lane % 4`, a lane holds:
//   of A [16 x 16]: pairs at columns 2c of rows g and g + 8, then at columns 2c + 8 of both;
//   of B [16 x 8]:  pairs at rows 2c and 2c + 8 of column g;
//   of the sums [16 x 8]: columns 2c and 2c + 1 of row g, then of row g + 8.

#define MMA(type)                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
        ".f32 "                                                           \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

DEVICE void mma_f16(float* sums, uint4 a, u32 b0, u32 b1) { MMA("f16"); }
DEVICE void mma_bf16(float* sums, uint4 a, u32 b0, u32 b1) { MMA("bf16"); }

// The same for A [16 x 8] and B [8 x 8] of f32, whose low 13 bits are ignored. A lane holds single
// values, at `c` and `c + 4` where the others have pairs at 2c and 2c + 8.
DEVICE void mma_tf32(float* sums, uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same for A [16 x 32] and B [32 x 8] of signed bytes, with sums of i32. A lane holds four bytes
// where the others have a pair.
DEVICE void mma_bytes(u32* sums, uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Transposes an 8 x 8 matrix of which a lane holds the pair at column 2c of row g.
DEVICE u32 transpose_pairs(u32 pair) {
    u32 result;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
    return result;
}

// Loads four such matrices from shared memory. Lane `l` names row `l % 8` of matrix `l / 8`.
DEVICE uint4 load_matrices(const void* row) {
    uint4 v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(row))
                 : "memory");
    return v;
}

// `a * b + c`, held between 0 and 1. NaN gives 0.
DEVICE float saturated_multiply_add(float a, float b, float c) {
    float result;
    asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
    return result;
}

// For a number that is neither tiny nor huge.
DEVICE float fast_reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

#if HOPPER
// A `wgmma`'s sums as operands, in registers of the given `kind`, and their names in the instruction.
#define SUMS_4(kind, i) kind(sums[i]), kind(sums[i + 1]), kind(sums[i + 2]), kind(sums[i + 3])
#define SUMS_16(kind, i) SUMS_4(kind, i), SUMS_4(kind, i + 4), SUMS_4(kind, i + 8), SUMS_4(kind, i + 12)
#define SUMS_32(kind, i) SUMS_16(kind, i), SUMS_16(kind, i + 16)
#define SUMS_64(kind) SUMS_32(kind, 0), SUMS_32(kind, 32)
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_32                                                                      \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// How a `wgmma` names planes `2 * step` and the next of a panel (`panel.cuh`).
template <int WIDTH> DEVICE u64 describe_panel(const u8* panel, u32 step) {
    // In units of 16 bytes: the start, the step between planes, and that between 8 columns.
    const u32 low = ((shared_address(panel) & 0x3ffff) >> 4) + 2 * step * WIDTH + (WIDTH << 16);
    return low | u64(128 >> 4) << 32;
}

// Starts `sums = A * B`, or `+=`, for 64 or 128 columns of B. Four neighbouring warps do it
// together, each with its own 16 rows. B is a step of a panel.
template <int WIDTH, bool ADD, bool BF16> DEVICE void wgmma(float* sums, uint4 a, const u8* panel, u32 step) {
    const u64 descriptor = describe_panel<WIDTH>(panel, step);
#define OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor), "n"(int(ADD))
#define WGMMA(type)                                                                                            \
    if constexpr (WIDTH == 64) {                                                                               \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FIRST_32                 \
                     "}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"                                             \
                     : SUMS_32("+f", 0)                                                                        \
                     : OPERANDS);                                                                              \
    } else {                                                                                                   \
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" FIRST_32 ", " SECOND_32 \
                     "}, {%64, %65, %66, %67}, %68, %69, 1, 1, 0;"                                             \
                     : SUMS_64("+f")                                                                           \
                     : OPERANDS);                                                                              \
    }
    if constexpr (BF16) {
        WGMMA("bf16")
    } else {
        WGMMA("f16")
    }
}

// The same in signed bytes, of which a plane has 16 for each column.
template <int WIDTH, bool ADD> DEVICE void wgmma_bytes(u32* sums, uint4 a, const u8* panel, u32 step) {
    const u64 descriptor = describe_panel<WIDTH>(panel, step);
    if constexpr (WIDTH == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" FIRST_32 "}, {%32, %33, %34, %35}, %36, %37;"
                     : SUMS_32("+r", 0)
                     : OPERANDS);
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FIRST_32 ", " SECOND_32
                     "}, {%64, %65, %66, %67}, %68, %69;"
                     : SUMS_64("+r")
                     : OPERANDS);
    }
}

// The same in f16, where A is a step of a panel too, whose 64 columns are the four warps' rows. B may also
// have 32 columns.
template <int WIDTH, bool ADD> DEVICE void wgmma_panels(float* sums, const u8* rows, const u8* panel, u32 step) {
    const u64 a = describe_panel<64>(rows, step), b = describe_panel<WIDTH>(panel, step);
    if constexpr (WIDTH == 32) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" FIRST_16 "}, %16, %17, %18, 1, 1, 0, 0;"
                     : SUMS_16("+f", 0)
                     : "l"(a), "l"(b), "n"(int(ADD)));
    } else if constexpr (WIDTH == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                     : SUMS_32("+f", 0)
                     : "l"(a), "l"(b), "n"(int(ADD)));
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_32 ", " SECOND_32
                     "}, %64, %65, %66, 1, 1, 0, 0;"
                     : SUMS_64("+f")
                     : "l"(a), "l"(b), "n"(int(ADD)));
    }
}

// The same in signed bytes, for 32 columns of B.
template <bool ADD> DEVICE void wgmma_byte_panels(u32* sums, const u8* rows, const u8* panel, u32 step) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k32.s32.s8.s8 {" FIRST_16 "}, %16, %17, %18;"
                 : SUMS_16("+r", 0)
                 : "l"(describe_panel<64>(rows, step)), "l"(describe_panel<32>(panel, step)), "n"(int(ADD)));
}

// Comes between writing the registers of a `wgmma` and starting it.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_end_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Raises a signal so many times.
DEVICE void raise_signal(u64* signal, u32 times) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(signal)), "r"(times) : "memory");
}

// One thread starts a copy from global to shared memory, which raises a signal when it is done. A
// `wgmma` needs no fence to read it.
DEVICE void start_bulk_copy(void* to, const void* from, u32 bytes, u64* signal) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(signal)), "r"(bytes)
                 : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(signal))
                 : "memory");
}

// The same for data that is read once, so that it does not push code and activations out of the L2 cache.
DEVICE void start_bulk_stream(void* to, const void* from, u32 bytes, u64* signal) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(signal)), "r"(bytes)
                 : "memory");
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(signal)), "l"(policy)
        : "memory");
}

// Comes between writing shared memory and the barrier after which a `wgmma` reads it.
DEVICE void wgmma_publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving a value's uses across the fences above.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Four neighbouring warps give up registers, or take those that others gave up.
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
#endif
