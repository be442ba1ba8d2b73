// What the routed experts, or the shared one, add to a run of the stream. Experts in another part
// of the stack are left to that part's dispatch.

fn self_weighted_biases(token: u32, column: u32) -> f32 {
    var sum = 0.0;
    if SELF_DOWN_HAS_BIAS {
        for (var slot = 0u; slot < SELF_SLOTS; slot++) { // unrolled for speed
            let route = routes[token * SLOTS + SELF_FIRST_SLOT + slot];
            let bias = route.weight * self_down_bias(route.expert, column);
            sum += select(0.0, bias, self_down_holds(route.expert));
        }
    }
    return sum;
}

// A team takes the runs of all the slots in turn, so that short rows keep all its threads busy.
fn self_add_experts(earlier: Sums, group: vec2<u32>) -> Sums {
    var sums = earlier;
    for (var index = thread % TEAM; index < SELF_SLOTS * SELF_HIDDEN_RUNS; index += TEAM) {
        let slot = group.y * SLOTS + SELF_FIRST_SLOT + index / SELF_HIDDEN_RUNS;
        self_down_expert = routes[slot].expert;
        if self_down_holds(self_down_expert) {
            let run = index % SELF_HIDDEN_RUNS;
            sums = self_down_add_run(sums, group.x, run, slot * HIDDEN_PITCH, 0u);
        }
    }
    return sums;
}
