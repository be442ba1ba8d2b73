// One side's rows, as its sealer asks for them.

fn self_source(row: u32, column: u32) -> f32 {
    return open_value(self_slot_row(open_slot(), head, SINK_TOKENS + row), column);
}
