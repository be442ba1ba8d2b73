// Stores one head of one token of a sealed type in its slot.

fn self_store(head: u32) {
    for (var pair = thread; pair < SELF_STRIDE / 2u; pair += THREADS) {
        let word =
            to_f16(self_at(head, 2u * pair)) | (to_f16(self_at(head, 2u * pair + 1u)) << 16u);
        if position < SINK_TOKENS {
            slots[self_slot_row(segment.slot, head, position) / 4u + pair] = word;
        }
        let row = SINK_TOKENS + position % PAGE_TOKENS;
        store_open(self_slot_row(open_slot(), head, row) / 4u + pair, word);
    }
}
