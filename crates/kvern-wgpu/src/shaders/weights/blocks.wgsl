// Finding the blocks of one weight matrix.
//
// A block is a body of whole units, which are 16-byte vectors or words, and a few other bytes
// before or after it. In a mapped file these lie as GGUF has them, at any address. In an aligned
// matrix each row holds all its bodies and then all the rest, so a unit takes one load.
//
// Each type has a `self_fetch` that only loads a run and a `self_unpack` that only computes, so
// that a kernel can start many loads before it waits for the first.

fn self_block(row: u32, index: u32) -> Block {
    let start = self_start() + row * params.self_part.row_bytes;
    if SELF_ALIGNED {
        let bodies = self_columns() / SELF_BLOCK_VALUES * SELF_BODY_BYTES;
        let rest = bodies + index * (SELF_BLOCK_BYTES - SELF_BODY_BYTES);
        return Block(start / SELF_UNIT_BYTES + index * SELF_BODY_UNITS, start + rest);
    }
    let block = start + index * SELF_BLOCK_BYTES;
    return Block(block + SELF_BODY_START, block
        + select(0u, SELF_BODY_BYTES, SELF_BODY_START == 0u));
}
