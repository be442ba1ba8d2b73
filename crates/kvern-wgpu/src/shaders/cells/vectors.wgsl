// Workgroup memory that cooperative matrices load and store, in cells of four values.

var<workgroup> self_cells: array<vec4<self_Value>, SELF_VALUES / 4u>;

// `at` counts values, and is a multiple of 4.
fn self_put(at: u32, values: vec4<self_Value>) {
    self_cells[at / 4u] = values;
}

fn self_get(at: u32) -> vec4<self_Value> {
    return self_cells[at / 4u];
}
