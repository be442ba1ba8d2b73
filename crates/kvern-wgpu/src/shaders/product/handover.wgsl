// Rounds activations to signed bytes for a matvec, in the form that `weights/quantised.wgsl`
// describes. The kernel that makes them calls this where it can, which saves a dispatch. Only a
// norm's weights are applied here: its factor needs the whole row, so the matvec applies that.

var<storage> next_norm: array<f32>; // [columns]
var<storage, read_write> handed: array<u32>; // [tokens][3][runs] vectors

// Up to HANDED_COLUMNS consecutive values of one token, with and without the norm's weights.
// Each run is padded, so that threads on different runs use different banks.
var<workgroup> handing: array<vec2<f32>, HANDED_COLUMNS / 32u * 33u>;

fn norm_weight(column: u32, columns: u32) -> f32 {
    if !HANDS_TO_NORM {
        return 1.0;
    }
    return next_norm[min(column, columns - 1u)];
}

fn offer_activation(index: u32, value: f32, weight: f32) {
    handing[index + index / 32u] = vec2(value * weight, value);
}

// Stores the `count` runs that were offered, from `first_run` on, in the row of `runs` that begins
// at vector `row_start`. A thread takes half a run.
fn hand_over(row_start: u32, runs: u32, first_run: u32, count: u32) {
    workgroupBarrier();
    let run = first_run + thread / 2u;
    if thread >= 2u * count || run >= runs {
        return;
    }
    let start = thread / 2u * 33u;
    var peak = 1e-30;
    var squares = 0.0;
    for (var i = 0u; i < 32u; i++) { // unrolled for speed
        let value = handing[start + i];
        peak = max(peak, abs(value.x));
        squares = fma(value.y, value.y, squares);
    }
    let step = peak / 127.0;
    let codes = 4u * (row_start + thread % 2u * runs + run);
    var sum = 0.0;
    for (var word = 0u; word < 4u; word++) {
        let at = start + thread % 2u * 16u + 4u * word;
        let values =
            vec4(handing[at].x, handing[at + 1u].x, handing[at + 2u].x, handing[at + 3u].x);
        let rounded = round(values * (127.0 / peak));
        handed[codes + word] = pack4xI8(vec4<i32>(rounded));
        sum += total_of(rounded);
    }
    let facts = 4u * (row_start + 2u * runs + run);
    handed[facts + 1u + thread % 2u] = bitcast<u32>(sum * step);
    handed[facts + 3u * (thread % 2u)] = bitcast<u32>(select(step, squares, thread % 2u == 1u));
}
