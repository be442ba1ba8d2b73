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

fn self_rotate(columns: u32, inverse: bool) {
    workgroupBarrier();
    for (var distance = 1u; distance < SELF_ROTATION_BLOCK; distance *= 2u) {
        for (var pair = thread; pair < columns / 2u; pair += THREADS) {
            let low = 2u * pair - (pair & (distance - 1u));
            let high = low + distance;
            // The signs come before the first stage, or after the last one of the inverse.
            let factors = vec2(self_factor(low), self_factor(high));
            let before = select(vec2(1.0), factors, !inverse && distance == 1u);
            let after = select(vec2(1.0), factors, inverse && 2u * distance == SELF_ROTATION_BLOCK);
            let a = rotating[low] * before.x;
            let b = rotating[high] * before.y;
            rotating[low] = (a + b) * after.x;
            rotating[high] = (a - b) * after.y;
        }
        workgroupBarrier();
    }
}
