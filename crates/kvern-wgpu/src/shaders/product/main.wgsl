// Up to three matrices over the same activations share one dispatch.

@compute @workgroup_size(THREADS)
fn main(place: Place, @builtin(workgroup_id) group: vec3<u32>) {
    take_place(place);
    if each_owns(group.x) { each_multiply(group.xy); }
}
