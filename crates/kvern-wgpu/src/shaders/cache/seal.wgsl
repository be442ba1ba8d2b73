// Seals the pages that a batch completes. Along x are the sides, and along y the heads.

var<storage> slots: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    head = group.y;
    take_segment(group.z);
    let sinks = select(0u, SINK_TOKENS, page_index() == 0u);
    if group.x == u32(!EACH_IS_KEY) { each_seal(own_page(), head, sinks); }
}
