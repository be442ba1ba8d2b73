// Prepares the queries, where the op that appended their tokens has not just done so.
// Along x are a segment's queries, and along y the KV heads.

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    head = group.y;
    take_segment(group.z);
    let query = first_query() + group.x;
    if query < end_query() {
        rotate_query(query);
    }
}
