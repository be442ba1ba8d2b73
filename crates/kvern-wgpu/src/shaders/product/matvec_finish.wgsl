// The end of a matvec. One that hands over has all the tokens and a run of rows in each workgroup.

fn self_own_row(group: vec2<u32>) -> u32 {
    return group.x * GROUP_ROWS + own_row();
}

fn self_finish(group: vec2<u32>, value: f32, weight: f32) {
    self_store(own_token(group), self_own_row(group), value);
    if HANDS_OVER {
        if thread < 32u * TOKENS {
            offer_activation(thread, value, weight);
        }
        hand_over_tokens(params.self_part.rows / 32u, group.x, params.tokens);
    }
}
