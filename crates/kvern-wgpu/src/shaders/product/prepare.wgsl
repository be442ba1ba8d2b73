// Normalises activations, and puts them in the FORM that a product kernel reads. A thread takes
// four columns, and a row is padded with zeros to whole runs of 32. Shapes count 16-byte vectors.

// [tokens][8][runs]: f32, so that threads on neighbouring runs read neighbouring vectors.
const FLOATS = 0u;
// [tokens][runs][4]: f16, each row divided by its entry in `row_scales` so that none overflows.
const HALVES = 1u;

struct Params {
    columns: u32,
    runs: u32,
    epsilon: f32,
}

var<immediate> params: Params;
var<storage, read_write> prepared: array<u32>;
var<storage, read_write> row_scales: array<f32>; // [tokens]

// The norm's factor for a row, and the row's largest magnitude before that factor.
fn measure(token: u32) -> vec2<f32> {
    var squares = vec4(0.0);
    var peak = vec4(0.0);
    for (var first = thread; first < 8u * params.runs; first += 8u * THREADS) {
        for (var i = 0u; i < 8u; i++) { // unrolled for speed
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

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) thread_id: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(num_subgroups) subgroup_count: u32,
    @builtin(subgroup_invocation_id) member_id: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
) {
    take_place(thread_id, subgroup_id, subgroup_count, member_id);
    let token = group.y;
    // Fetched before the row is measured, so that the two waits on memory overlap.
    var values =
        weighted(input_quad(token, group.x * THREADS + thread), group.x * THREADS + thread);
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
        if first != group.x * THREADS {
            values = weighted(input_quad(token, quad), quad);
        }
        values *= factor;
        let row = token * 8u * params.runs;
        if quad >= 8u * params.runs {
            break;
        }
        if FORM == FLOATS {
            for (var i = 0u; i < 4u; i++) { // unrolled
                prepared[4u * (row + quad % 8u * params.runs + quad / 8u) + i] =
                    bitcast<u32>(values[i]);
            }
        } else {
            prepared[2u * (row + quad)] = pack2x16float(values.xy);
            prepared[2u * (row + quad) + 1u] = pack2x16float(values.zw);
        }
    }
}
