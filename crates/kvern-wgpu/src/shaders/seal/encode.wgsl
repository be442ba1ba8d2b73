// Rounds keys with error feedback, as `SealedFormat::encode` does. Along x are sixteens of rows.
//
// A row has eight threads, and each goes through its dimensions with another width of grid. It
// makes errors e, and learns L·e on the way. Those beyond the trials have width 0, so that their
// errors are the negated row y. That gives the others L·y, by which they judge their results.

var<storage> work: array<vec4<f32>>;
var<storage, read_write> row_scales: array<f32>; // [segments][KV_HEADS][PAGE_TOKENS]

// Four columns of L. Reads run on past its last row, for sums that are never used.
var<workgroup> panel: array<vec4<f32>, THREADS + 32u>;
var<workgroup> weighed_rows: array<vec4<f32>, THREADS / 8u>; // a quad of L·y
var<workgroup> fits: array<f32, THREADS>;

// For each quad of dimensions from the present one on, what the errors so far add to L·e.
var<private> carried: array<vec4<f32>, METRIC_QUADS + 1u>;

fn fetch_panel(quad: u32) -> vec4<f32> {
    let last = KEY_STRIDE / 4u - 1u;
    return work[(work_start + FACTORS) / 4u + min(quad, last) * METRIC_BLOCK
        + min(thread, METRIC_BLOCK - 1u)];
}

// Adds the errors of the quad that starts at `first` of its block, and moves on to the next.
fn carry(first: u32, errors: vec4<f32>) {
    for (var strip = 0u; strip < METRIC_STRIPS; strip++) { // unrolled for speed
        if first + 4u + 32u * strip < METRIC_BLOCK {
            for (var i = 0u; i < 8u; i++) { // unrolled for speed
                let at = first + 4u + 32u * strip + 4u * i;
                let rows = mat4x4(panel[at], panel[at + 1u], panel[at + 2u], panel[at + 3u]);
                carried[8u * strip + i] =
                    multiply_add(transpose(rows), errors, carried[8u * strip + i + 1u]);
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    take_work(index, group);
    let row = group.x * (THREADS / 8u) + thread / 8u;
    let trial = thread % 8u;
    let rms = work[(work_start + SPREADS + row) / 4u][row % 4u];
    let step = select(0.0, SCALE_TRIALS[trial] * rms * KEY_STEP, rms >= 1e-12);
    let inverse = select(0.0, 1.0 / step, step > 0.0);

    var words = array<u32, KEY_STRIDE / 32u * KEY_BITS>();
    var sums = vec3(0.0); // yᵀMy, yᵀMc and cᵀMc, with the levels c times `step`
    var next_panel = fetch_panel(0u);
    for (var quad = 0u; quad < KEY_STRIDE / 4u; quad++) {
        let first = quad % METRIC_QUADS * 4u;
        if first == 0u {
            carried = array<vec4<f32>, METRIC_QUADS + 1u>();
        }
        let values = work[(work_start + ROWS) / 4u + quad * PAGE_TOKENS + row];
        panel[thread] = next_panel;
        next_panel = fetch_panel(quad + 1u);
        workgroupBarrier();

        var errors = vec4(0.0);
        var weighed_errors: vec4<f32>;
        var weights: vec4<f32>;
        var codes = 0u;
        for (var i = 0u; i < 4u; i++) { // unrolled
            let earlier = carried[0][i] + dot(panel[first + i], errors);
            let wanted = (values[i] - earlier) * inverse;
            let nearest = key_nearest(abs(wanted));
            codes |= key_code(wanted, nearest) << (8u * i);
            errors[i] = step * select(nearest.x, -nearest.x, wanted < 0.0) - values[i];
            weighed_errors[i] = earlier + errors[i];
            weights[i] = panel[first + i][i];
        }
        carry(first, errors);
        if trial == 7u {
            weighed_rows[thread / 8u] = -weighed_errors;
        }
        workgroupBarrier();

        let weighed = weighed_rows[thread / 8u];
        let levels = weighed + weighed_errors;
        sums += weights * mat3x4(weighed * weighed, weighed * levels, levels * levels);
        let packed = key_pack(codes, quad % 8u);
        words[quad / 8u * KEY_BITS + quad % 8u * KEY_LOW_BITS / 8u] |= packed.x;
        if KEY_HIGH_BITS > 0u {
            words[quad / 8u * KEY_BITS + key_high_word(quad % 8u)] |= packed.y;
        }
    }

    let fit = select(0.0, sums.y * inverseSqrt(sums.z), step > 0.0);
    fits[thread] = fit;
    workgroupBarrier();
    let own = thread - trial;
    var best = own;
    for (var i = 1u; i < TRIAL_COUNT; i++) {
        best = select(best, own + i, fits[own + i] > fits[best]);
    }
    if thread != best {
        return;
    }
    // This scale keeps the row's projection on itself, so scores stay unbiased.
    row_scales[(group.z * KV_HEADS + head) * PAGE_TOKENS + row] =
        select(0.0, step * sums.x / sums.y, fit > 0.0);
    let start = key_strip_start(own_page(), head, 0u) + row;
    for (var word = 0u; word < KEY_STRIDE / 32u * KEY_BITS; word++) {
        key_pages[start + word * PAGE_TOKENS] = words[word];
    }
}
