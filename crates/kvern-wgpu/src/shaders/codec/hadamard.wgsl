// A block-diagonal Hadamard rotation after fixed signs. Blocks of 1 leave everything in place.

// The sign of a column, over the root of the block's size.
fn self_factor(column: u32) -> f32 {
    let i = column % SELF_ROTATION_BLOCK;
    var word = 0u;
    for (var w = 0u; w < SELF_SIGN_WORDS; w++) { // unrolled
        word = select(word, SELF_NEGATED[w], i / 32u == w);
    }
    return select(SELF_NORMALISER, -SELF_NORMALISER, ((word >> (i % 32u)) & 1u) == 1u);
}

fn self_apply_signs(columns: u32) {
    for (var column = thread; column < columns; column += THREADS) {
        rotating[column] *= self_factor(column);
    }
    workgroupBarrier();
}

fn self_rotate(columns: u32, inverse: bool) {
    workgroupBarrier();
    if !inverse {
        self_apply_signs(columns);
    }
    // Two stages at a time, which halves the barriers.
    var distance = 1u;
    for (; 4u * distance <= SELF_ROTATION_BLOCK; distance *= 4u) {
        for (var quad = thread; quad < columns / 4u; quad += THREADS) {
            let at = 4u * quad - 3u * (quad & (distance - 1u)) + distance * vec4(0u, 1u, 2u, 3u);
            let low = rotating[at.x] + rotating[at.y] * vec2(1.0, -1.0);
            let high = rotating[at.z] + rotating[at.w] * vec2(1.0, -1.0);
            let mixed = vec4(low + high, low - high);
            for (var i = 0u; i < 4u; i++) { // unrolled
                rotating[at[i]] = mixed[i];
            }
        }
        workgroupBarrier();
    }
    if distance < SELF_ROTATION_BLOCK {
        for (var pair = thread; pair < columns / 2u; pair += THREADS) {
            let low = 2u * pair - (pair & (distance - 1u));
            let mixed = rotating[low] + rotating[low + distance] * vec2(1.0, -1.0);
            rotating[low] = mixed.x;
            rotating[low + distance] = mixed.y;
        }
        workgroupBarrier();
    }
    if inverse {
        self_apply_signs(columns);
    }
}
