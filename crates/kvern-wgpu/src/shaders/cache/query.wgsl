// Puts one query in the form that attention reads: its columns in the space of the keys' codes,
// and then its plain ones. For cooperative matrices they are f16, in the first half of their room.

var<storage, read_write> queries: array<f32>; // [tokens, KV_HEADS, GROUP, HEAD_SIZE]
var<storage, read_write> rotated: array<u32>; // [KV_HEADS][params.queries][QUERY_COLUMNS]

fn query_at(query: u32, column: u32) -> f32 {
    return select(0.0, queries[start_of(query) + min(column, HEAD_SIZE - 1u)], column < HEAD_SIZE);
}

fn prepared_column(query: u32, column: u32) -> f32 {
    if column < KEY_ROTATED_COLUMNS {
        return rotating[column];
    }
    return query_at(query, column - KEY_ROTATED_COLUMNS);
}

fn rotate_query(query: u32) {
    for (var column = thread; column < KEY_ROTATED_COLUMNS; column += THREADS) {
        rotating[column] = query_at(query, column - key_lead());
    }
    key_rotate(KEY_ROTATED_COLUMNS, false);
    let start = rotated_start(query);
    if PREFILL_TAKES_HALVES && segment.len > SHORT_SEGMENT {
        for (var pair = thread; pair < QUERY_COLUMNS / 2u; pair += THREADS) {
            let high = to_f16(prepared_column(query, 2u * pair + 1u));
            rotated[start + pair] = to_f16(prepared_column(query, 2u * pair)) | (high << 16u);
        }
        return;
    }
    for (var column = thread; column < QUERY_COLUMNS; column += THREADS) {
        rotated[start + column] = bitcast<u32>(prepared_column(query, column));
    }
}
