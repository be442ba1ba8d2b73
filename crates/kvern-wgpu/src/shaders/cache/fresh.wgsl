// The f16 bits of a value in a segment that is a whole page, from the layer's own buffer.

var<storage> self_fresh: array<f32>; // [tokens, KV_HEADS, HEAD_SIZE]

fn self_fresh_bits(head: u32, row: u32, column: u32) -> u32 {
    let start = ((segment.first_token + row) * KV_HEADS + head) * HEAD_SIZE;
    return select(0u, to_f16(self_fresh[start + min(column, HEAD_SIZE - 1u)]), column < HEAD_SIZE);
}
