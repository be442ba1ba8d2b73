// Counts a submission that has run to its end.

var<storage, read_write> count: array<u32>;

@compute @workgroup_size(THREADS)
fn main() {
    count[0] += 1u;
}
