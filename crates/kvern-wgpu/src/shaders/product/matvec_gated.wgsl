// A gate and an up projection in one matvec.

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    let gates = first_sums(group.xy);
    let ups = second_sums(group.xy);
    let gate = own_total(gates);
    let value = gated(gate, own_total(ups));
    if own_token() < TOKENS {
        first_store(group.y * TOKENS + own_token(), group.x * group_rows() + own_row(), value);
    }
}
