// Products of a warp's 16 rows, held in registers, with a panel that the block shares.
//
// A panel is f16 in shared memory, as planes of `[columns][8]`: each holds 8 steps of the summed
// axis. A panel of bytes has 16 in their place. Hopper reads a panel in place and asynchronously; other cards
// load it into registers.
#pragma once
#include <common.cuh>

template <int WIDTH> constexpr u32 PLANE_BYTES = 16 * WIDTH;
template <int WIDTH> constexpr bool IS_ASYNCHRONOUS = HOPPER && WIDTH >= 32;

// Comes between writing a panel and the barrier after which it is read.
DEVICE void publish_panel() {
#if HOPPER
    wgmma_publish();
#endif
}

// NVIDIA's assembler (13.0) can hand out the registers of a `wgmma` operand that a loop never writes, although the
// next turn needs them. So such a loop adds a `zero` that the assembler does not know.
DEVICE void keep_operand(uint4& rows, u32 zero) {
    if (HOPPER) rows = {rows.x + zero, rows.y + zero, rows.z + zero, rows.w + zero};
}

// Planes `2 * step` and the next of a panel of 64 columns, as an A operand: 16 for each of four neighbouring warps.
DEVICE uint4 load_rows(const u8* panel, u32 step) {
    return load_matrices(panel + (2 * step + lane() / 16) * PLANE_BYTES<64> + (warp() % 4 * 16 + lane() % 16) * 16);
}

// The reverse.
DEVICE void store_rows(u8* panel, u32 step, uint4 rows) {
    u32 words[4];
    unpack(rows, words);
    UNROLL for (u32 i = 0; i < 4; i++)
        store(panel + (2 * step + i / 2) * PLANE_BYTES<64> + (warp() % 4 * 16 + i % 2 * 8) * 16 + 4 * lane(), words[i]);
}

// Calls `use(column, b0, b1)` with each B operand of those planes of any panel, for 8 columns at a time.
template <int WIDTH, class Use> DEVICE void for_each_operand(const u8* panel, u32 step, Use use) {
    const u8* own = panel + (2 * step + lane() / 8 % 2) * PLANE_BYTES<WIDTH> + (lane() / 16 * 8 + lane() % 8) * 16;
    UNROLL for (u32 column = 0; column < WIDTH; column += 16) {
        const uint4 b = load_matrices(own + 16 * column);
        use(column, b.x, b.y), use(column + 8, b.z, b.w);
    }
}

// A warp's `[16][WIDTH]` sums, as `WIDTH / 8` tensor-core tiles. Those of bytes are the bits of an i32.
template <int WIDTH, class Value = float> struct Sums {
    Value values[WIDTH / 2];

    DEVICE void clear() { UNROLL for (u32 i = 0; i < WIDTH / 2; i++) values[i] = 0; }

    // Starts a group of products with these rows.
    template <int COUNT> DEVICE void begin(uint4 (&rows)[COUNT]) {
#if HOPPER
        if constexpr (IS_ASYNCHRONOUS<WIDTH>) {
            UNROLL for (u32 i = 0; i < COUNT; i++) pin(rows[i].x), pin(rows[i].y), pin(rows[i].z), pin(rows[i].w);
            pin_values();
            wgmma_fence();
        }
#endif
    }

    // The same where the rows are a panel too.
    DEVICE void begin() {
#if HOPPER
        if constexpr (IS_ASYNCHRONOUS<WIDTH>) pin_values(), wgmma_fence();
#endif
    }

    // Adds, or without `ADD` takes, the product of `rows` and planes `2 * step` and the next.
    template <bool ADD = true, bool BF16 = false> DEVICE void multiply(uint4 rows, const u8* panel, u32 step) {
#if HOPPER
        if constexpr (IS_ASYNCHRONOUS<WIDTH>) return wgmma<WIDTH, ADD, BF16>(values, rows, panel, step);
#endif
        if constexpr (!ADD) clear();
        for_each_operand<WIDTH>(panel, step, [&](u32 column, u32 b0, u32 b1) {
            BF16 ? mma_bf16(values + column / 2, rows, b0, b1) : mma_f16(values + column / 2, rows, b0, b1);
        });
    }

    // The same for signed bytes.
    template <bool ADD = true> DEVICE void multiply_bytes(uint4 rows, const u8* panel, u32 step) {
#if HOPPER
        wgmma_bytes<WIDTH, ADD>(values, rows, panel, step);
#else
        if constexpr (!ADD) clear();
        for_each_operand<WIDTH>(panel, step,
                                [&](u32 column, u32 b0, u32 b1) { mma_bytes(values + column / 2, rows, b0, b1); });
#endif
    }

    // The same for f16 rows that are a panel too, as `load_rows` reads it.
    template <bool ADD = true> DEVICE void multiply_panels(const u8* rows, const u8* panel, u32 step) {
#if HOPPER
        wgmma_panels<WIDTH, ADD>(values, rows, panel, step);
#else
        multiply<ADD>(load_rows(rows, step), panel, step);
#endif
    }

    // The same for signed bytes, and 32 columns.
    template <bool ADD = true> DEVICE void multiply_byte_panels(const u8* rows, const u8* panel, u32 step) {
#if HOPPER
        wgmma_byte_panels<ADD>(values, rows, panel, step);
#else
        multiply_bytes<ADD>(load_rows(rows, step), panel, step);
#endif
    }

    DEVICE void end() {
#if HOPPER
        if constexpr (IS_ASYNCHRONOUS<WIDTH>) wgmma_end_group();
#endif
    }

    // Waits until at most `PENDING` groups are unfinished. With none, the values can be read.
    template <int PENDING = 0> DEVICE void wait() {
#if HOPPER
        if constexpr (IS_ASYNCHRONOUS<WIDTH>) {
            wgmma_wait<PENDING>();
            if constexpr (PENDING == 0) pin_values();
        }
#endif
    }

    // For sums that join a group of products which others begin.
    DEVICE void pin_values() {
#if HOPPER
        UNROLL for (u32 i = 0; i < WIDTH / 2; i++) pin(values[i]);
#endif
    }
};
