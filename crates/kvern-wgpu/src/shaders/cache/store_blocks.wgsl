// Encodes one unit of one token into a page of blocks, a chunk of columns at a time.

fn self_store(first_head: u32) {
    let page = own_page() * SELF_PAGE_BYTES;
    let row = position % PAGE_TOKENS;
    let end = min((first_head + SELF_UNIT_HEADS) * HEAD_SIZE, SELF_COLUMNS);
    for (var first = first_head * HEAD_SIZE; first < end; first += SELF_CHUNK) {
        for (var i = thread; i < SELF_CHUNK; i += THREADS) {
            rotating[i] = finite(self_at((first + i) / HEAD_SIZE, (first + i) % HEAD_SIZE));
        }
        self_rotate(SELF_CHUNK, false);
        self_quantize();
        for (var i = thread; i < min(SELF_CHUNK, end - first); i += THREADS) {
            let fields = self_fields(row, first + i);
            self_put(page + fields[0].x, fields[0].y, SELF_LOW_BITS, self_codes[i]);
            if SELF_BITS == 3u {
                self_put(page + fields[1].x, fields[1].y, 1u, self_codes[i] >> 2u);
            }
            if i % SELF_BLOCK == 0u {
                let scale = self_scales[i / SELF_BLOCK];
                let at = (first + i) / SELF_BLOCK * PAGE_TOKENS + row;
                self_put(page + SELF_SCALES + 2u * at, 0u, 16u, scale);
                if SELF_RULE == POLAR {
                    self_put(page + SELF_RESIDUALS + at, 0u, 8u, scale >> 16u);
                }
            }
        }
    }
}
