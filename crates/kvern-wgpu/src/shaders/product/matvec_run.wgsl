// A run of a matvec whose activations are bytes, or f32 for dense weights.

fn self_load_input(start: u32, run: u32) -> self_Input {
    var input: self_Input;
    for (var i = 0u; i < SELF_INPUT_VECTORS; i++) { // unrolled
        let at = start + i * self_runs() + run;
        if SELF_IS_DENSE {
            input[i] = prepared[at];
        } else {
            input[i] = rounded[at];
        }
    }
    return input;
}

fn self_add_products(earlier: Sums, raw: array<self_Raw, 4>, place: RunPlace) -> Sums {
    let runs = array(self_unpack(raw[0], place.run), self_unpack(raw[1], place.run),
        self_unpack(raw[2], place.run), self_unpack(raw[3], place.run));
    var sums = earlier;
    for (var token = 0u; token < TOKENS; token++) { // unrolled for speed
        let input = self_load_input(self_input_start(place, token), place.run);
        let products = vec4(self_dot(runs[0], input), self_dot(runs[1], input),
            self_dot(runs[2], input), self_dot(runs[3], input));
        sums[token] += select(vec4(0.0), products, place.is_inside);
        if !SELF_IS_DENSE {
            let squares = bitcast<f32>(input[2].w);
            sums[TOKENS + token / 4u][token % 4u] += select(0.0, squares, place.is_inside);
        }
    }
    return sums;
}
