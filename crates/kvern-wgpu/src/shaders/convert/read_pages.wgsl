// Rows of sealed pages with one head, which is one chunk.

fn source_load(index: u32, first: u32) {
    let page = index / PAGE_TOKENS * SOURCE_PAGE_BYTES;
    let row = index % PAGE_TOKENS;
    let unit = bitcast<f32>(source_bytes(page + SOURCE_UNITS));
    let scale = unit * f32(source_bytes(page + SOURCE_SCALES + row) & 0xffu);
    for (var column = thread; column < CHUNK; column += THREADS) {
        let fields = source_fields(row, column);
        var code = (source_bytes(page + fields[0].x) >> fields[0].y) % (1u << SOURCE_LOW_BITS);
        if SOURCE_HIGH_BITS > 0u {
            let high = (source_bytes(page + fields[1].x) >> fields[1].y) % (1u << SOURCE_HIGH_BITS);
            code |= high << SOURCE_LOW_BITS;
        }
        if SOURCE_BITS == 6u {
            rotating[column] = scale * grid_levels(6u, code).x;
        } else {
            rotating[column] = scale * SOURCE_LEVELS[code];
        }
    }
    source_rotate(CHUNK, true);
    for (var column = thread; column < CHUNK; column += THREADS) {
        rotating[column] += from_f16(source_bytes(page + SOURCE_MEANS + 2u * column));
    }
}
