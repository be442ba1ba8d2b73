// The rows of the page that a segment completes.

fn self_source(row: u32, column: u32) -> f32 {
    if is_whole_page() {
        return from_f16(self_fresh_bits(head, row, column));
    }
    let start = self_slot_row(segment.slot, head, SINK_TOKENS + row) / 4u;
    return from_f16(slots[start + column / 2u] >> (column % 2u * 16u));
}
