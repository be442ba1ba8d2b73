// What `runtime.cpp` does for a kernel.
#pragma once

// Where the running thread is.
struct ThreadPlace {
    unsigned thread, threads, lanes;
    unsigned group[3], groups[3];
};

#pragma GCC visibility push(default)
extern "C" {
ThreadPlace thread_place();
void meet_threadgroup();
// Waits for the whole SIMD-group. The last lane to come calls `work` with every lane's operands.
void meet_simdgroup(void* operands, void (*work)(void** lanes, unsigned width));
}
#pragma GCC visibility pop
