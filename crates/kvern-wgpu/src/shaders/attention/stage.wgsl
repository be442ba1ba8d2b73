// Stages the f16 rows of the segments that are whole pages, where the op that appended them has not
// just done so. Along x are rows, and along y heads.

var<storage, read_write> staged: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    take_segment(group.z);
    if is_whole_page() {
        each_stage(group.y, group.x);
    }
}
