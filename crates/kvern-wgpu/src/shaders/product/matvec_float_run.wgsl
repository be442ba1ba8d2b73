// A run of a matvec over quantised weights and f32 activations, for GPUs that multiply bytes slowly.
// A few codes at a time become floats, once for all the tokens.

fn self_add_products(earlier: Sums, raw: array<self_Raw, 4>, place: RunPlace) -> Sums {
    let runs = array(self_unpack(raw[0], place.run), self_unpack(raw[1], place.run),
        self_unpack(raw[2], place.run), self_unpack(raw[3], place.run));
    // [half][token], with the four rows in a vector
    var halves: array<array<vec4<f32>, TOKENS>, 2>;
    for (var quad = 0u; quad < 8u; quad++) { // unrolled
        let low = vec4(runs[0].low[quad % 4u], runs[1].low[quad % 4u], runs[2].low[quad % 4u],
            runs[3].low[quad % 4u]);
        let high = vec4(runs[0].high[quad % 4u], runs[1].high[quad % 4u], runs[2].high[quad % 4u],
            runs[3].high[quad % 4u]);
        let codes = raised_codes(select(low, high, quad >= 4u));
        for (var token = 0u; token < TOKENS; token++) { // unrolled for speed
            let input = rounded[self_input_start(place, token) + quad * self_runs() + place.run];
            halves[quad / 4u][token] =
                multiply_add(codes, bitcast<vec4<f32>>(input), halves[quad / 4u][token]);
        }
    }

    let scales = transpose(mat4x2(runs[0].scale, runs[1].scale, runs[2].scale, runs[3].scale));
    let offsets = transpose(mat4x2(runs[0].offset, runs[1].offset, runs[2].offset, runs[3].offset));
    var sums = earlier;
    for (var token = 0u; token < TOKENS; token++) { // unrolled for speed
        let at = self_input_start(place, token) + 8u * self_runs() + place.run;
        let facts = bitcast<vec4<f32>>(rounded[at]);
        let low = scales[0] * (halves[0][token] - CODE_RAISE * facts.y) + offsets[0] * facts.y;
        let high = scales[1] * (halves[1][token] - CODE_RAISE * facts.z) + offsets[1] * facts.z;
        sums[token] += select(vec4(0.0), low + high, place.is_inside);
        sums[TOKENS + token / 4u][token % 4u] += select(0.0, facts.w, place.is_inside);
    }
    return sums;
}
