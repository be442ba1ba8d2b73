// What the kernels of a mixture share. Each token has SLOTS routes: one for each expert that it
// chose, the best first, and then one for any shared expert, which is the only one of its stacks.

struct Route {
    expert: u32,
    weight: f32,
}

// Some tokens that chose the same expert, for one tile of a grouped product.
struct Tile {
    expert: u32,
    first: u32, // in the sorted order
    count: u32, // 0 for a tile that is not used
}

// Some consecutive experts of a stack, which lie in one buffer.
struct Stack {
    first_expert: u32,
    end_expert: u32,
    rows: u32, // of one expert
    columns: u32,
    row_bytes: u32,
    places: u32, // where `facts` has [experts][start in bytes, scale]
    biases: u32, // where `facts` has [experts, rows]
}
