// Many tokens, sorted by expert.
//
// A *pair* is one routed slot of one token, numbered `token * used + slot`. Each expert's pairs are
// cut into token tiles, and the grouped product takes those as the plain one takes a step's. The
// order within an expert depends on timing, but no token's arithmetic depends on its place.
#pragma once
#include <common.cuh>

// The step has room for the most tiles that any choices could make. Those left over have no pairs.
struct GroupTile {
    u32 expert, count;
    const u32* pairs;  // [count]
};
