// Up to three matrices over the same activations share one dispatch.

@compute @workgroup_size(THREADS)
fn main(place: Place, @builtin(workgroup_id) group: vec3<u32>) {
    take_place(place);
    copy_grids();
    if each_owns(group.x) { each_multiply(group.xy - vec2(params.each_part.first_group, 0u)); }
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
