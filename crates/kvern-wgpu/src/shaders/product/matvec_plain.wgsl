// One workgroup's rows of a matvec.

fn self_multiply(group: vec2<u32>) {
    let held = self_held(own_token(group), self_own_row(group));
    let weight = norm_weight(self_own_row(group), params.self_part.rows);
    self_finish(group, combined(held, self_total(self_sums(group))), weight);
}
