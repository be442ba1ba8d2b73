// One workgroup's rows of a matvec.

fn self_multiply(group: vec2<u32>) {
    let row = (group.x - params.self_part.first_group) * group_rows() + own_row();
    let token = select(params.tokens, group.y * TOKENS + own_token(), own_token() < TOKENS);
    let held = self_held(token, row);
    self_store(token, row, combined(held, own_total(self_sums(group))));
}
