// Stages one row. Two whole pages never start within the same PAGE_TOKENS tokens of a batch.

fn self_stage(head: u32, row: u32) {
    let start = self_slot_row(segment.first_token / PAGE_TOKENS, head, SINK_TOKENS + row) / 4u;
    for (var pair = thread; pair < SELF_STRIDE / 2u; pair += THREADS) {
        let high = self_fresh_bits(head, row, 2u * pair + 1u);
        staged[start + pair] = self_fresh_bits(head, row, 2u * pair) | (high << 16u);
    }
}
