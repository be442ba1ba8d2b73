// How some warps of a block fill a place in shared memory again and again, for others to read.
// Its uses are counted from 0, and every thread on either side makes the calls of that side.
#pragma once
#include <common.cuh>

struct Handover {
    u64 full, empty;

    // One thread does this, before a barrier of the block.
    DEVICE void prepare(u32 writing_threads, u32 reading_threads) {
        prepare_signal(&full, writing_threads), prepare_signal(&empty, reading_threads);
    }

    DEVICE void begin_writing(u32 use) {
        if (use != 0) wait_for_signal(&empty, use - 1);
        __syncwarp();
    }

    DEVICE void end_writing() { raise_signal(&full); }

    DEVICE void begin_reading(u32 use) {
        wait_for_signal(&full, use);
        __syncwarp();
    }

    DEVICE void end_reading() { raise_signal(&empty); }
};
