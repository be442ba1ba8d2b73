// The columns that this head's codes are spread over, as `PageLayout::window` gives them.

fn self_window_start() -> u32 {
    return head * SELF_STRIDE / SELF_WINDOW_STEP * SELF_WINDOW_STEP;
}

fn self_window_columns() -> u32 {
    let end = ((head + 1u) * SELF_STRIDE + SELF_WINDOW_STEP - 1u) / SELF_WINDOW_STEP;
    return select(end * SELF_WINDOW_STEP - self_window_start(), SELF_WINDOW, SELF_WINDOWS_ALIKE);
}

// The columns of the window before the head's own.
fn self_lead() -> u32 {
    return head * SELF_STRIDE - self_window_start();
}
