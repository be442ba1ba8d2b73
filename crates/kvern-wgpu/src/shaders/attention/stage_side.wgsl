// Stages one row.

var<storage> self_fresh: array<f32>; // [tokens, KV_HEADS, HEAD_SIZE]

fn self_fresh_bits(head: u32, row: u32, column: u32) -> u32 {
    let start = ((segment.first_token + row) * KV_HEADS + head) * HEAD_SIZE;
    return select(0u, to_f16(self_fresh[start + min(column, HEAD_SIZE - 1u)]), column < HEAD_SIZE);
}

fn self_stage(head: u32, row: u32) {
    let start = self_slot_row(open_slot(), head, SINK_TOKENS + row) / 4u;
    for (var pair = thread; pair < SELF_STRIDE / 2u; pair += THREADS) {
        let high = self_fresh_bits(head, row, 2u * pair + 1u);
        staged[start + pair] = self_fresh_bits(head, row, 2u * pair) | (high << 16u);
    }
}
