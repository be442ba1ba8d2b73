// Stores one head of one token in a dense page.

var<storage, read_write> self_words: array<u32>;

fn self_store(head: u32) {
    let words = SELF_STRIDE * SELF_BITS / 32u;
    let row = head * PAGE_TOKENS + position % PAGE_TOKENS;
    for (var i = thread; i < words; i += THREADS) {
        var word = to_float(SELF_FLOAT, self_at(head, i * 32u / SELF_BITS));
        if SELF_BITS == 16u {
            word |= to_float(SELF_FLOAT, self_at(head, 2u * i + 1u)) << 16u;
        }
        self_words[own_page() * (SELF_PAGE_BYTES / 4u) + row * words + i] = word;
    }
}
