// Workgroup memory that cooperative matrices load and store, in cells of one value. Metal takes a
// pointer to nothing else.

var<workgroup> self_cells: array<self_Value, SELF_VALUES>;

// `at` counts values, and is a multiple of 4.
fn self_put(at: u32, values: vec4<self_Value>) {
    for (var i = 0u; i < 4u; i++) { // unrolled
        self_cells[at + i] = values[i];
    }
}

fn self_get(at: u32) -> vec4<self_Value> {
    return vec4(self_cells[at], self_cells[at + 1u], self_cells[at + 2u], self_cells[at + 3u]);
}
