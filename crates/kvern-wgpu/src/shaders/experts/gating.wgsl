// An expert's hidden value, as `Gating::apply` defines it. Zeros give zero.

fn gated(gate: f32, up: f32) -> f32 {
    if IS_CLAMPED {
        let held = min(gate, LIMIT);
        return held * sigmoid(CLAMPED_SLOPE * held) * (clamp(up, -LIMIT, LIMIT) + 1.0);
    }
    return activated(gate) * up;
}
