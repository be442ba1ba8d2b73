// What the kernels over weights share. They take a row in runs of 32 values.

// Where a block's two pieces start, in bytes; an aligned body counts vectors or words.
struct Block {
    body: u32,
    rest: u32,
}

// Two bytes, still in the word that they came in.
struct Short {
    word: u32,
    shift: u32,
}

fn bits_of(bytes: Short) -> u32 {
    return (bytes.word >> bytes.shift) & 0xffffu;
}

fn byte_of(bytes: Short) -> u32 {
    return (bytes.word >> bytes.shift) & 0xffu;
}

alias Pair = array<vec4<u32>, 2>;
alias Values = array<vec4<f32>, 8>;

// The grids of this kernel's types, end to end. A word holds four signed bytes. A grid with eight
// values in an entry has all the first words, and then all the second.
var<storage> grids: array<u32>;
// Lookups are scattered, and workgroup memory serves those much faster than a cache does.
var<workgroup> grid_copy: array<u32, max(COPIED_GRID_WORDS, 4u)>;

// Every thread of a workgroup calls this before it unpacks anything.
fn copy_grids() {
    if COPIED_GRID_WORDS > 0u {
        for (var first = 0u; first < COPIED_GRID_WORDS; first += THREADS) {
            let index = min(first + thread, max(COPIED_GRID_WORDS, 1u) - 1u);
            grid_copy[index] = grids[index];
        }
        workgroupBarrier();
    }
}

// The words at four indices of `grids`.
fn grid_words(indices: vec4<u32>) -> vec4<u32> {
    if COPIED_GRID_WORDS > 0u {
        return vec4(grid_copy[indices.x], grid_copy[indices.y],
            grid_copy[indices.z], grid_copy[indices.w]);
    }
    return vec4(grids[indices.x], grids[indices.y], grids[indices.z], grids[indices.w]);
}
