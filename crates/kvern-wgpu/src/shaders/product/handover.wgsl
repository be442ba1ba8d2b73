// Puts activations in the form that a matvec over quantised weights reads. The kernel that makes them
// calls this where it can, which saves a dispatch. Only a norm's weights are applied here: its factor
// needs the whole row, so the matvec applies that.
//
// A run of 32 takes HANDED_VECTORS. The first are its values: signed bytes in two vectors, or f16 in
// four, with each four in the order 0, 2, 1, 3. The last is four f32: the values' scale, the sums of
// the low and of the high 16, and the sum of their squares before the norm's weights.

var<storage> next_norm: array<f32>; // [columns]
var<storage, read_write> handed: array<u32>; // [tokens][HANDED_VECTORS][runs] vectors

// Up to HANDED_COLUMNS values, with and without the norm's weights. Each run is padded, so that
// threads on different runs use different banks.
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

// The first vector of a token's row of `runs`.
fn handed_row(token: u32, runs: u32) -> u32 {
    return token * HANDED_VECTORS * runs;
}

// Stores the `count` runs that were offered, from `first_run` on, in the row of `runs` that begins
// at vector `row_start`.
fn hand_over(row_start: u32, runs: u32, first_run: u32, count: u32) {
    workgroupBarrier();
    let run = first_run + thread / 2u;
    if thread < 2u * count && run < runs {
        hand_half_run(row_start + run, runs);
    }
}

// The same, where what was offered is one run of each of the first `tokens`.
fn hand_over_tokens(runs: u32, run: u32, tokens: u32) {
    workgroupBarrier();
    if thread < 2u * tokens {
        hand_half_run(handed_row(thread / 2u, runs) + run, runs);
    }
}

// Two threads share an offered run. Its vectors go `runs` apart, from `first` on.
fn hand_half_run(first: u32, runs: u32) {
    let start = thread / 2u * 33u;
    let half = thread % 2u;
    var peak = 1e-30;
    var squares = 0.0;
    for (var i = 0u; i < 32u; i++) { // unrolled for speed
        let value = handing[start + i];
        peak = max(peak, abs(value.x));
        squares = fma(value.y, value.y, squares);
    }
    const IN_BYTES = HANDED_VECTORS == 3u;
    // Sixteen products of an f16 with a signed byte must stay finite.
    const LARGEST = select(30.0, 127.0, IN_BYTES);
    let step = peak / LARGEST;
    var sum = 0.0;
    for (var quad = 0u; quad < 4u; quad++) {
        let at = start + 16u * half + 4u * quad;
        var values = vec4(handing[at].x, handing[at + 1u].x, handing[at + 2u].x, handing[at + 3u].x)
            * (LARGEST / peak);
        if IN_BYTES {
            values = round(values);
            handed[4u * (first + half * runs) + quad] = pack4xI8(vec4<i32>(values));
        } else {
            let words = vec2(pack2x16float(values.xz), pack2x16float(values.yw));
            let word = 4u * (first + (2u * half + quad / 2u) * runs) + quad % 2u * 2u;
            handed[word] = words.x;
            handed[word + 1u] = words.y;
            values = from_halves(F16, words);
        }
        sum += total_of(values);
    }
    let facts = 4u * (first + (HANDED_VECTORS - 1u) * runs);
    handed[facts + 1u + half] = bitcast<u32>(sum * step);
    handed[facts + 3u * half] = bitcast<u32>(select(step, squares, half == 1u));
}
