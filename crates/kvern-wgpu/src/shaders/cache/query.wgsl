// Puts one query in the form that attention reads: its columns in the space of the keys' codes,
// and then its plain ones.

var<storage, read_write> queries: array<f32>; // [tokens, KV_HEADS, GROUP, HEAD_SIZE]
var<storage, read_write> rotated: array<f32>; // [KV_HEADS][params.queries][QUERY_COLUMNS]

fn query_at(query: u32, column: u32) -> f32 {
    return select(0.0, queries[start_of(query) + min(column, HEAD_SIZE - 1u)], column < HEAD_SIZE);
}

fn rotate_query(query: u32) {
    for (var column = thread; column < KEY_ROTATED_COLUMNS; column += THREADS) {
        rotating[column] = query_at(query, column - key_lead());
    }
    key_rotate(KEY_ROTATED_COLUMNS, false);
    let start = rotated_start(query);
    for (var column = thread; column < KEY_ROTATED_COLUMNS; column += THREADS) {
        rotated[start + column] = rotating[column];
    }
    for (var column = thread; column < KEY_PLAIN_COLUMNS; column += THREADS) {
        rotated[start + KEY_ROTATED_COLUMNS + column] = query_at(query, column);
    }
}
