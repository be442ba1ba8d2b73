// A gate and an up projection in one matvec.

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    copy_grids();
    let weight = norm_weight(first_own_row(group.xy), params.first_part.rows);
    let gates = first_sums(group.xy);
    let ups = second_sums(group.xy);
    let gate = first_total(gates);
    first_finish(group.xy, gated(gate, second_total(ups)), weight);
}
