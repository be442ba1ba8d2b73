// Normalises activations, and puts them in the FORM that a product kernel reads. A thread takes
// four columns, and a row is padded with zeros to whole runs of 32. Shapes count 16-byte vectors.

// [tokens][3][runs]: signed bytes, as weights/quantised.wgsl describes them.
const BYTES = 0u;
// [tokens][8][runs]: f32, so that threads on neighbouring runs read neighbouring vectors.
const FLOATS = 1u;
// [tokens][runs][4]: f16, each row divided by its entry in `row_scales` so that none overflows.
const HALVES = 2u;

struct Params {
    columns: u32,
    runs: u32,
    epsilon: f32,
}

var<immediate> params: Params;
var<storage> input: array<f32>; // [tokens, columns]
var<storage> norm: array<f32>; // [columns]
var<storage, read_write> prepared: array<u32>;
var<storage, read_write> row_scales: array<f32>; // [tokens]

var<workgroup> peaks: array<f32, THREADS>;
var<workgroup> code_sums: array<i32, THREADS>;

fn columns_of(quad: u32) -> vec4<u32> {
    return min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(params.columns - 1u));
}

fn input_quad(token: u32, quad: u32) -> vec4<f32> {
    let at = token * params.columns + columns_of(quad);
    let values = vec4(input[at.x], input[at.y], input[at.z], input[at.w]);
    return select(vec4(0.0), values, 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(params.columns));
}

fn weighted(values: vec4<f32>, quad: u32) -> vec4<f32> {
    if !HAS_NORM {
        return values;
    }
    let at = columns_of(quad);
    return values * vec4(norm[at.x], norm[at.y], norm[at.z], norm[at.w]);
}

// The norm's factor for a row, and the row's largest magnitude before that factor.
fn measure(token: u32) -> vec2<f32> {
    var squares = vec4(0.0);
    var peak = vec4(0.0);
    for (var first = thread; first < 8u * params.runs; first += 8u * THREADS) {
        for (var i = 0u; i < 8u; i++) { // unrolled
            let values = input_quad(token, first + i * THREADS);
            squares = fma(values, values, squares);
            peak = max(peak, abs(weighted(values, first + i * THREADS)));
        }
    }
    offer_sum(0u, vec4(total_of(squares)));
    if FORM == HALVES {
        offer_max(1u, vec4(largest_of(peak)));
    }
    workgroupBarrier();
    let factor = inverseSqrt(take_sum(0u).x / f32(params.columns) + params.epsilon);
    return vec2(select(1.0, factor, HAS_NORM), select(0.0, take_max(1u).x, FORM == HALVES));
}

fn store_bytes(token: u32, quad: u32, values: vec4<f32>) {
    peaks[thread] = largest_of(abs(values));
    workgroupBarrier();
    var peak = 1e-30;
    for (var i = 0u; i < 8u; i++) { // unrolled
        peak = max(peak, peaks[(thread & ~7u) + i]);
    }
    let codes = vec4<i32>(round(values * (127.0 / peak)));
    code_sums[thread] = codes.x + codes.y + codes.z + codes.w;
    workgroupBarrier();
    if quad / 8u < params.runs {
        let at = 4u * (token * 3u * params.runs + quad / 8u);
        prepared[at + quad % 8u / 4u * 4u * params.runs + quad % 4u] = pack4xI8(codes);
        if quad % 4u == 0u {
            let sum = code_sums[thread] + code_sums[thread + 1u] + code_sums[thread + 2u] + code_sums[thread + 3u];
            let facts = at + 8u * params.runs;
            prepared[facts] = bitcast<u32>(peak / 127.0);
            prepared[facts + 1u + quad % 8u / 4u] = bitcast<u32>(f32(sum) * (peak / 127.0));
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    place: Place,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
) {
    take_place(place);
    let token = group.y;
    var factor = 1.0;
    if HAS_NORM || FORM == HALVES {
        let measured = measure(token);
        factor = measured.x;
        if FORM == HALVES {
            let step = max(measured.y, 1e-30) / 16384.0;
            row_scales[token] = factor * step;
            factor = 1.0 / step;
        }
    }
    for (var first = group.x * THREADS; first < 8u * params.runs; first += groups.x * THREADS) {
        let quad = first + thread;
        let values = weighted(input_quad(token, quad), quad) * factor;
        let row = token * 8u * params.runs;
        if FORM == BYTES {
            store_bytes(token, quad, values);
        } else if quad < 8u * params.runs {
            if FORM == FLOATS {
                for (var i = 0u; i < 4u; i++) { // unrolled
                    prepared[4u * (row + quad % 8u * params.runs + quad / 8u) + i] = bitcast<u32>(values[i]);
                }
            } else {
                prepared[2u * (row + quad)] = pack2x16float(values.xy);
                prepared[2u * (row + quad) + 1u] = pack2x16float(values.zw);
            }
        }
    }
}
