// What the kernels for a few tokens' gate and up products share. Experts' matrices lie one above the other, as the
// row tiles of one *tall* matrix, with the shared expert's last.
//
// In these kernels and in those of `down.cuh`, a row's sum is that of its tiles' products, in their order. So a
// token gets the same bits from each.
#pragma once
#include <experts/router.cuh>
#include <experts/stack.cuh>
#include <weights/matvec_ring.cuh>
#include <weights/rounding.cuh>

// Where one of the tall matrix's row tiles comes from.
struct TallPart {
    u32 index;  // of the expert, in that matrix
    u32 row_tile;
    bool is_shared;

    // For a matrix of so many routed experts.
    DEVICE TallPart(u32 tall_tile, u32 routed) {
        is_shared = CONSTANT(has_shared) && tall_tile >= routed * CONSTANT(slot_tiles);
        index = is_shared ? routed : min(DIVIDED(tall_tile, slot_tiles), routed - 1);
        row_tile = tall_tile - index * CONSTANT(slot_tiles);
    }
};

struct Up {
    Router router;
    // The routed experts' in the first format, and the shared one's in the second. One that this launch
    // leaves out has no row tiles.
    Stack stacks[2];
    Grids grids;
    float* hidden;  // [tokens][hidden_pitch]: for each slot in turn, `slot_pitch` apart
    u32 hidden_pitch, slot_pitch;

    DEVICE u32 tall_tiles(u32 routed) const { return routed * CONSTANT(slot_tiles) + stacks[1].row_tiles; }

    // `experts` lists the tall matrix's routed ones.
    DEVICE Tile tile(const TallPart& part, const u32* experts, u32 column_tile) const {
        const u8* start = part.is_shared ? stacks[1].tiles : stacks[0].tiles_of(experts[part.index]);
        const u32 index = part.row_tile * column_tiles() + column_tile;
        return {start + u64(index) * Tile::tile_bytes(part.is_shared), part.is_shared};
    }

    DEVICE Output output(const TallPart& part, const u32* experts) const {
        return part.is_shared ? stacks[1].output : stacks[0].output_of(experts[part.index]);
    }

    DEVICE float* hidden_of(u32 token, u32 slot) const {
        return hidden + u64(token) * hidden_pitch + slot * slot_pitch;
    }
};
