// What the indexer's kernels share. `Indexer` in `kvern-ops` defines the op.

struct Params {
    positions: u32, // where the batch has each token's position
    tables: u32, // and where it says where each token's page table starts
    first_token: u32, // of the pass
    end_token: u32,
    stride: u32, // from one token's scores to the next's
}

var<immediate> params: Params;
var<storage> batch: array<u32>;

// Those that are whole, up to a token.
fn blocks_at(token: u32) -> u32 {
    return (batch[params.positions + token] + 1u) / BLOCK_TOKENS;
}

// Where the cache has the key of a block of a token's sequence, in keys.
fn key_of(token: u32, block: u32) -> u32 {
    return batch[batch[params.tables + token] + block / PAGE_BLOCKS] * PAGE_BLOCKS + block % PAGE_BLOCKS;
}
