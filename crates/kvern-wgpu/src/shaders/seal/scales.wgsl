// Stores the scales of a page's keys, once all of them are known.

var<storage> row_scales: array<f32>; // [segments][KV_HEADS][PAGE_TOKENS]

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    take_work(index, group);
    row_facts[thread] = row_scales[(group.z * KV_HEADS + head) * PAGE_TOKENS + thread];
    workgroupBarrier();
    key_store_scales(own_page(), head);
}
