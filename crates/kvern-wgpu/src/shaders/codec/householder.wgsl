// TurboQuant's dense rotation of 128 columns. A thread sums four outputs over a quarter of the
// inputs, so that its loads of the matrix are few, wide and independent.

var<storage> self_householder: array<vec4<f32>>; // [forward, inverse][128 inputs][32]

var<workgroup> self_quarters: array<array<vec4<f32>, 32>, 4>;

fn self_rotate(columns: u32, inverse: bool) {
    let first = thread / 32u * 32u;
    for (var block = 0u; block < columns; block += 128u) {
        workgroupBarrier();
        var sums = vec4(0.0);
        let start = 32u * (u32(inverse) * 128u + first) + thread % 32u;
        for (var i = 0u; i < 32u; i++) { // unrolled for speed
            sums += rotating[block + first + i] * self_householder[start + 32u * i];
        }
        self_quarters[thread / 32u][thread % 32u] = sums;
        workgroupBarrier();
        var sum = 0.0;
        for (var quarter = 0u; quarter < 4u; quarter++) { // unrolled
            sum += self_quarters[quarter][thread / 4u][thread % 4u];
        }
        rotating[block + thread] = sum;
    }
    workgroupBarrier();
}
