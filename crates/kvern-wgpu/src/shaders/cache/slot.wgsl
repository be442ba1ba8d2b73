// The byte address of a sealed side's f16 row in a slot: the sinks come first, then the open page.

fn self_slot_row(slot: u32, head: u32, row: u32) -> u32 {
    return slot * SLOT_BYTES + SELF_SINKS
        + (head * (SINK_TOKENS + PAGE_TOKENS) + row) * 2u * SELF_STRIDE;
}
