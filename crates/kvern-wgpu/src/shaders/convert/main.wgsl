// `cpy` and `set_rows`: a workgroup takes CHUNK columns of one row through `rotating`.

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let row = params.first_row + group.y;
    source_load(row, group.x * CHUNK);
    workgroupBarrier();
    var target_row = row;
    if params.scatters == 1u {
        target_row = batch[params.row_indices + row];
    }
    target_store(target_row, group.x * CHUNK);
}
