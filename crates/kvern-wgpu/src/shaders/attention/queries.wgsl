// Loads four queries side by side, already scaled. Those from `end` on repeat the last.

var<storage> queries: array<f32>; // [tokens, KV_HEADS, GROUP, HEAD_SIZE]

fn query_column(first: u32, end: u32, column: u32) -> vec4<f32> {
    var values: vec4<f32>;
    for (var i = 0u; i < 4u; i++) { // unrolled
        values[i] = queries[start_of(min(first + i, end - 1u)) + min(column, HEAD_SIZE - 1u)];
    }
    return select(vec4(0.0), values * params.scale, column < HEAD_SIZE);
}

// Leaves them in `rotating`, in the space of the keys' codes.
fn rotate_queries(first: u32, end: u32) {
    for (var column = thread; column < KEY_ROTATED_COLUMNS; column += THREADS) {
        rotating[column] = query_column(first, end, column - key_lead());
    }
    key_rotate(KEY_ROTATED_COLUMNS, false);
}
