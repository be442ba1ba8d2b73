// Reads f32 activations four columns at a time, with zeros beyond the end of a row.

var<storage> input: array<vec4<f32>>; // [tokens, columns] values
var<storage> norm: array<vec4<f32>>; // [columns] values, padded with zeros

fn stored_quad(token: u32, quad: u32) -> vec4<f32> {
    let columns = 4u * quad + vec4(0u, 1u, 2u, 3u);
    let at = token * params.columns + min(columns, vec4(params.columns - 1u));
    var values = input[at.x / 4u];
    if !ROWS_ARE_ALIGNED {
        for (var i = 0u; i < 4u; i++) { // unrolled
            values[i] = input[at[i] / 4u][at[i] % 4u];
        }
    }
    return select(vec4(0.0), values, columns < vec4(params.columns));
}

fn weighted(values: vec4<f32>, quad: u32) -> vec4<f32> {
    if !HAS_NORM {
        return values;
    }
    return values * norm[min(quad, (params.columns - 1u) / 4u)];
}
