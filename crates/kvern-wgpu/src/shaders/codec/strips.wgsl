// Where single codes lie in a page of strips.

// A code's low bits, and its high ones if it has three or six: each a byte of the page and a shift.
fn self_fields(row: u32, column: u32) -> array<vec2<u32>, 2> {
    let index = select(row, column, SELF_IS_KEY) % 32u;
    let first_word = select(row / 32u * SELF_BITS * 32u + column % 32u, row, SELF_IS_KEY);
    let word_bytes = 4u * select(32u, PAGE_TOKENS, SELF_IS_KEY);
    let first = column / 32u * SELF_STRIP_BYTES + 4u * first_word + index % 4u;
    let low = index / 4u * SELF_LOW_BITS;
    let high = index / 4u * SELF_HIGH_BITS;
    return array(vec2(first + low / 8u * word_bytes, low % 8u),
        vec2(first + (SELF_LOW_BITS + high / 8u) * word_bytes, high % 8u));
}
