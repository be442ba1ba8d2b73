// How the experts' kernels whose blocks have one token multiply their tiles.
#pragma once
#include <experts/codes.cuh>
#include <weights/matvec.cuh>

// Each tile's products get a place of their own among the sums.
template <class Tiles> DEVICE void multiply_tiles(const Tiles& tiles, const Shared& shared) {
    tiles.for_each([](u32) {},
                   [&](const WeightFormat& format, const u8* tile, u32 turn, u32 column_tile) {
                       const CodesOperand token = CodesOperand::of(shared.activations[column_tile], shared.zeros);
                       const float product = TileCodes(format, tile).multiply(token);
                       if (TileCodes::has_row()) shared.sum(turn, column_tile, TileCodes::own_row()) = product;
                   });
}
