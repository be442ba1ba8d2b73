// Memory and threads for the emulated Metal adapter. `adapter/runtime.rs` calls it, and so do the kernels.
#include "runtime.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "guarded.hpp"
#include "threads.hpp"

extern "C" {

// Metal's buffers start as zeros.
Guarded* allocate(size_t bytes, unsigned char** start) {
    Guarded* memory = new Guarded(bytes, 0);
    *start = memory->start;
    return memory;
}

void release(Guarded* memory) { delete memory; }

ThreadPlace thread_place() {
    return {threadIdx.x, blockDim.x, emulator::LANES, {blockIdx.x, blockIdx.y, blockIdx.z},
            {gridDim.x, gridDim.y, gridDim.z}};
}

void meet_threadgroup() { emulator::meet(0, 0, true); }

void meet_simdgroup(void* operands, void (*work)(void**, unsigned)) {
    emulator::in_warp(*(char*)operands, [&](char** lanes) { work((void**)lanes, emulator::LANES); });
}

// Runs a kernel's library, whose threadgroup variables lie in `memory`. Returns what went wrong, or null.
const char* dispatch(void (*kernel)(const void*), const void* buffers, const Dimensions* groups, unsigned threads,
                     unsigned char* const* memory) {
    const size_t bytes = memory[1] - memory[0];
    if (bytes > 32 << 10) return "it has over 32 KiB of threadgroup memory";
#ifdef __x86_64__
    // Apple's GPUs take subnormal floats for zeros.
    const unsigned usual = _mm_getcsr();
    _mm_setcsr(usual | 0x8040);
#endif
    const char* failure = emulator::run_grid({*groups, {threads, 1, 1}, buffers, 0, memory[0], bytes}, kernel);
#ifdef __x86_64__
    _mm_setcsr(usual);
#endif
    return failure;
}
}
