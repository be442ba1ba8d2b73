// A gate and an up projection in one matvec.

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    copy_grids();
    let tile = vec2(group.x, params.first_tile + group.y);
    let weight = norm_weight(first_own_row(tile), params.first_part.rows);
    let gates = first_sums(tile);
    let ups = second_sums(tile);
    let gate = first_total(gates);
    first_finish(tile, gated(gate, second_total(ups)), weight);
}
