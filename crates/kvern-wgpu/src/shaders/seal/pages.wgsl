// The long jobs of sealing, side by side along x: first the values', and then the keys'.

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    const VALUE_JOBS = u32(VALUE_FAMILY == SEALED);
    take_segment(group.z);
    let sinks = select(0u, SINK_TOKENS, page_index() == 0u);
    let is_key = group.x >= VALUE_JOBS;
    if is_key == EACH_IS_KEY { each_job(index, group, group.x - VALUE_JOBS, sinks); }
}
