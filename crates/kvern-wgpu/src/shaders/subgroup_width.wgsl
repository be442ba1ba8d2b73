// Reports the width of the subgroups that a driver gives a kernel on cooperative matrices.

var<storage, read_write> report: array<f32>; // the width, and then a fragment

@compute @workgroup_size(THREADS)
fn main(@builtin(subgroup_size) width: u32) {
    var factor: LeftFragment;
    var other: RightFragment;
    var sum: SumFragment;
    coopStore(coopMultiplyAdd(factor, other, sum), &report[4], FRAGMENT);
    report[0] = f32(width);
}
