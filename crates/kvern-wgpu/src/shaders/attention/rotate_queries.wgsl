// Prepares the batch's queries for prefill, four to a workgroup.

var<storage, read_write> rotated: array<vec4<f32>>; // [queries / 4][KV_HEADS][QUERY_COLUMNS]

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    head = group.y;
    let quad = group.z * GROUP + group.x;
    let end = params.tokens * GROUP;
    if 4u * quad >= end {
        return;
    }
    rotate_queries(4u * quad, end);
    let start = (quad * KV_HEADS + head) * QUERY_COLUMNS;
    for (var column = thread; column < KEY_ROTATED_COLUMNS; column += THREADS) {
        rotated[start + column] = rotating[column];
    }
    for (var column = thread; column < KEY_PLAIN_COLUMNS; column += THREADS) {
        rotated[start + KEY_ROTATED_COLUMNS + column] = query_column(4u * quad, end, column);
    }
}
