// TurboQuant's dense rotation of 128 columns. A thread sums four outputs over a quarter of the
// inputs, so that its loads of the matrix are few, wide and independent.

var<storage> self_householder: array<vec4<f32>>; // [forward, inverse][128 inputs][32]

var<workgroup> self_quarters: array<array<Lanes, 128>, 4>;

fn self_rotate(columns: u32, inverse: bool) {
    let lane = thread % 32u;
    let quarter = thread / 32u;
    for (var block = 0u; block < columns; block += 128u) {
        workgroupBarrier();
        var sums = array<Lanes, 4>();
        for (var first = 32u * quarter; first < 32u * quarter + 32u; first += 16u) {
            for (var i = 0u; i < 16u; i++) { // unrolled
                let entries = self_householder[(u32(inverse) * 128u + first + i) * 32u + lane];
                let input = rotating[block + first + i];
                for (var j = 0u; j < 4u; j++) { // unrolled
                    sums[j] += input * entries[j];
                }
            }
        }
        for (var j = 0u; j < 4u; j++) { // unrolled
            self_quarters[quarter][4u * lane + j] = sums[j];
        }
        workgroupBarrier();
        rotating[block + thread] = (self_quarters[0][thread] + self_quarters[1][thread])
            + (self_quarters[2][thread] + self_quarters[3][thread]);
    }
    workgroupBarrier();
}
