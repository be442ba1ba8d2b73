// The f16 rows and queries of the page that a segment completes.

var<storage> slots: array<u32>;
var<storage> staged: array<u32>;

// One column of the row that starts at this byte of the slots.
fn open_value(start: u32, column: u32) -> f32 {
    var word: u32;
    if is_whole_page() {
        word = staged[start / 4u + column / 2u];
    } else {
        word = slots[start / 4u + column / 2u];
    }
    return from_f16(word >> (column % 2u * 16u));
}
