// Up to three matrices over the same activations share one dispatch.

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) thread_id: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(num_subgroups) subgroup_count: u32,
    @builtin(subgroup_invocation_id) member_id: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    take_place(thread_id, subgroup_id, subgroup_count, member_id);
    copy_grids();
    let tile = params.first_tile + group.y;
    if each_owns(group.x) { each_multiply(vec2(group.x - params.each_part.first_group, tile)); }
}

// Where a tile finds a token's activations. Tiles may reach beyond the last token.
fn input_row(token: u32) -> u32 {
    return min(token, params.tokens - 1u);
}

// Whether to skip a tile's arithmetic from this token on. Only a step's last tile could, so that
// is not worth a branch here.
fn is_idle(token: u32) -> bool {
    return false;
}
