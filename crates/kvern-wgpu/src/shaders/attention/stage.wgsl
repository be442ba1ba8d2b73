// Rounds the rows of the segments that are whole pages into scratch that is laid out as slots, so
// that attention reads them as it reads any open page. Along x are rows, and along y heads.

var<storage, read_write> staged: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    take_segment(group.z);
    if is_whole_page() {
        each_stage(group.y, group.x);
    }
}
