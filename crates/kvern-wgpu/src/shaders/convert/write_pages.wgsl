// `cpy` into a sealed type: a workgroup seals a page.

var<private> page: u32;

fn target_source(row: u32, column: u32) -> f32 {
    return from_f16(to_f16(source_value(page * PAGE_TOKENS + row, column)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    page = params.first_row + group.y;
    target_seal(page, 0u, 0u);
}
