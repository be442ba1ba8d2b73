// How the kernels that read an expert once multiply a tile of it for its *takers*, the tokens that chose it.
#pragma once
#include <experts/chosen.cuh>
#include <experts/codes.cuh>
#include <weights/matvec_ring.cuh>

struct Takers {
    const RoundedGroup* rounded;  // [column tiles][groups of 8 tokens]
    u32 tokens;
    CodesOperand operand = {};
    u32 mask;
    u32 lane_slot;  // in which token `lane` has the expert

    // Moves on to a listed expert, or the shared one.
    DEVICE void find(Chosen& chosen, u32 index, bool is_shared) {
        lane_slot = lane() < tokens ? chosen.slot_of(index, is_shared, lane()) : NONE;
        mask = __ballot_sync(ALL_LANES, lane_slot != NONE);
    }

    DEVICE const RoundedGroup& group(u32 token, u32 column_tile) const {
        return rounded[column_tile * divide_up(tokens, 8) + token / 8];
    }

    // Takes the `count`-th tile of a ring, and calls `refill` once its place is free. A taker's activations are its
    // tile `tile_of(slot)`, and each lane that has a row calls `use(token, that tile, product)`.
    template <class TileOf, class Refill, class Use>
    DEVICE void multiply(const Ring& ring, u32 count, bool is_shared, TileOf tile_of, Refill refill, Use use) {
        u32 left = mask, token, column_tile;
        const auto fetch_next = [&] {
            token = __ffs(left) - 1, left &= left - 1;
            column_tile = tile_of(__shfl_sync(ALL_LANES, lane_slot, token));
            operand.fetch(group(token, column_tile), token);
        };
        fetch_next();
        ring.wait(count);
        with_format(is_shared, [&](const WeightFormat& format) {
            const TileCodes codes(format, ring.place(count));
            __syncwarp();
            refill();
            ROLLED while (true) {
                const float product = codes.multiply(operand);
                if (TileCodes::has_row()) use(token, column_tile, product);
                if (left == 0) break;
                fetch_next();
            }
        });
    }
};
