// Workgroup memory for sealing, which the two sides use in turn.

var<workgroup> row_facts: array<f32, PAGE_TOKENS>; // first weights, then scales
var<workgroup> mean_bits: array<u32, SEALED_COLUMNS>;
var<workgroup> strip_codes: array<array<u32, 33>, PAGE_TOKENS>; // padded rows of 32

// 32, as a number that compilers cannot see. Unrolling the loops over strips as well would make a
// kernel that takes seconds to compile, and longer to fetch than to run.
fn strip_step() -> u32 {
    return 32u + hidden_zero();
}
