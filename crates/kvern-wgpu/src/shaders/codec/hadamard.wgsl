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
    for (var distance = 1u; distance < SELF_ROTATION_BLOCK; distance *= 2u) {
        for (var pair = thread; pair < columns / 2u; pair += THREADS) {
            let low = 2u * pair - (pair & (distance - 1u));
            let a = rotating[low];
            let b = rotating[low + distance];
            rotating[low] = a + b;
            rotating[low + distance] = a - b;
        }
        workgroupBarrier();
    }
    if inverse {
        self_apply_signs(columns);
    }
}
