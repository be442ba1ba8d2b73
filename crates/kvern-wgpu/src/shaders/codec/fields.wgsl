// A buffer whose words are shared between rows, and so between workgroups.

var<storage, read_write> self_words: array<atomic<u32>>;

// Replaces `width` bits, from `shift` bits up in the byte at `address`, inside one word.
fn self_put(address: u32, shift: u32, width: u32, bits: u32) {
    let low = address % 4u * 8u + shift;
    let mask = (0xffffffffu >> (32u - width)) << low;
    if width == 32u {
        atomicStore(&self_words[address / 4u], bits);
    } else {
        atomicAnd(&self_words[address / 4u], ~mask);
        atomicOr(&self_words[address / 4u], (bits << low) & mask);
    }
}
