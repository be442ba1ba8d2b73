// Runs a grid on one CPU thread: a block at a time, with a fibre for each of its threads. The emulators of CUDA
// and of Metal share this, in CUDA's words: a block is a threadgroup, and a warp a SIMD-group.
//
// A warp runs as far as it can before another gets a turn, so a missing barrier shows. A block whose
// threads wait for each other for ever fails the launch.
#pragma once
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "launch.hpp"

static Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

#ifndef WARP_LANES
#define WARP_LANES 32
#endif

constexpr unsigned MAX_THREADS = 1024, LANES = WARP_LANES, BARRIERS = 16;
constexpr size_t STACK_BYTES = 128 << 10;

// For the compiler's own jumps, which take a fraction of the time of the C library's.
using Place = void* [5];

struct Fibre {
    Place place;
    bool exists;
};

struct Meeting {
    unsigned arrived;
    bool any;
    std::vector<unsigned> waiting;
};

struct Warp {
    unsigned arrived;
    void* operands[LANES];
};

Fibre fibres[MAX_THREADS];
Warp warps[MAX_THREADS / LANES];
Meeting barriers[BARRIERS];
std::vector<unsigned> ready;  // the last runs next
unsigned live_threads;
bool barrier_result;
Place launcher;
const Launch* current;
unsigned launch_count;
const char* failure;
void (*body)(const void*);

void run_fibre();

// Leaves the running fibre for good, or until someone makes it ready again.
[[noreturn]] __attribute__((noipa)) void run_next() {
    if (ready.empty()) __builtin_longjmp(launcher, 1);
    threadIdx.x = ready.back();
    ready.pop_back();
    Fibre& fibre = fibres[threadIdx.x];
    if (fibre.exists) __builtin_longjmp(fibre.place, 1);
    fibre.exists = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&start, run_fibre, 0);
    setcontext(&start);
    abort();
}

__attribute__((noipa)) void pause() {
    if (!__builtin_setjmp(fibres[threadIdx.x].place)) run_next();
}

// Lets all other threads run first, unless that has stopped helping.
void step_aside(unsigned tries) {
    if (tries < 1000) ready.insert(ready.begin(), threadIdx.x);
    pause();
}

void release(Meeting& barrier) {
    ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier_result = barrier.any;
    barrier.arrived = 0, barrier.any = false, barrier.waiting.clear();
}

void run_fibre() {
    for (;;) {
        body(current->parameters);
        if (--live_threads == barriers[0].arrived) release(barriers[0]);
        pause();
    }
}

// Barrier 0 is for all threads that have not ended.
__attribute__((noinline)) void meet(unsigned index, unsigned threads, bool waits, bool vote = false) {
    Meeting& barrier = barriers[index];
    barrier.any |= vote;
    if (waits) barrier.waiting.push_back(threadIdx.x);
    if (++barrier.arrived == (index == 0 ? live_threads : threads)) release(barrier);
    if (waits) pause();
}

// Waits for the whole warp. The last lane to come calls `work` with every lane's operands.
template <class T, class Work> void in_warp(T& operands, Work work) {
    Warp& warp = warps[threadIdx.x / LANES];
    warp.operands[threadIdx.x % LANES] = &operands;
    if (++warp.arrived < LANES) return pause();
    work((T**)warp.operands);
    warp.arrived = 0;
    for (unsigned lane = 0; lane < LANES; lane++) {
        if (lane != threadIdx.x % LANES) ready.push_back(threadIdx.x / LANES * LANES + lane);
    }
}

// Returns what went wrong, or null.
const char* run_grid(const Launch& launch, void (*kernel)(const void*)) {
    current = &launch, body = kernel, failure = nullptr, launch_count++;
    gridDim = launch.grid, blockDim = launch.block;
    static unsigned block;
    for (block = 0; block < gridDim.x * gridDim.y * gridDim.z && !failure; block++) {
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
        memset(launch.shared, 0xff, launch.shared_bytes);
        live_threads = blockDim.x;
        // Neighbouring blocks take their warps in opposite orders.
        for (unsigned thread = 0; thread < live_threads; thread++)
            ready.push_back(block % 2 ? thread : live_threads - 1 - thread);
        if (!__builtin_setjmp(launcher)) run_next();
        if (live_threads != 0) return "its threads wait for each other for ever";
        for (const Meeting& barrier : barriers) {
            if (barrier.arrived != 0) return "a barrier was left half full";
        }
    }
    return failure;
}

}  // namespace
}  // namespace emulator
