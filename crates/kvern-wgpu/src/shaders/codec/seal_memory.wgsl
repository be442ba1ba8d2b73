// Workgroup memory for sealing, which the two sides use in turn.

var<workgroup> row_facts: array<f32, PAGE_TOKENS>; // first weights, then scales
var<workgroup> mean_bits: array<u32, SEALED_COLUMNS>;
var<workgroup> strip_codes: array<array<u32, 33>, PAGE_TOKENS>; // padded rows of 32
