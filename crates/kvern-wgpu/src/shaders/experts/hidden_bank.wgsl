// One workgroup's run of hidden values, of a routed expert or of the shared one.

fn self_owns(group: u32) -> bool {
    return group >= SELF_FIRST_GROUP && group < SELF_FIRST_GROUP + SELF_SLOTS * SELF_HIDDEN_RUNS;
}

fn self_hidden(index: u32, token: u32) {
    let slot = token * SLOTS + SELF_FIRST_SLOT + index / SELF_HIDDEN_RUNS;
    let run = index % SELF_HIDDEN_RUNS;
    let route = routes[slot];
    // An expert in another part of its stacks is left to that part's dispatch.
    if !self_gate_holds(route.expert) || !self_up_holds(route.expert) {
        return;
    }
    self_gate_expert = route.expert;
    self_up_expert = route.expert;
    let row = 32u * run + own_row();
    let biases = vec2(self_gate_bias(route.expert, row), self_up_bias(route.expert, row));
    let gates = self_gate_sums(vec2(run, token));
    let ups = self_up_sums(vec2(run, token));
    let gate = self_gate_total(gates) + biases.x;
    let up = self_up_total(ups) + biases.y;
    let value = select(0.0, route.weight * gated(gate, up), row < params.self_gate_part.rows);

    if SELF_HANDS_FLOATS {
        if thread < 32u {
            let vector = slot * HIDDEN_PITCH + thread / 4u * SELF_HIDDEN_RUNS + run;
            handed[4u * vector + thread % 4u] = bitcast<u32>(value);
        }
    } else {
        if thread < 32u {
            offer_activation(thread, value, 1.0);
        }
        hand_over(slot * HIDDEN_PITCH, SELF_HIDDEN_RUNS, run, 1u);
    }
}
