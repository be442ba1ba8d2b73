// One logit of one token, straight from the stream. It stays in f32 whatever the router's type,
// since rounding could change a token's choice. A thread takes every THREADS-th run.

fn self_multiply(group: vec2<u32>) {
    var sums = vec4(0.0);
    var squares = vec4(0.0);
    for (var run = thread; run < params.runs; run += THREADS) {
        let weights = self_values(self_fetch(group.x, run), run);
        for (var quad = 0u; quad < 8u; quad++) { // unrolled for speed
            let values = stored_quad(group.y, 8u * run + quad);
            sums = fma(weights[quad], weighted(values, 8u * run + quad), sums);
            squares = fma(values, values, squares);
        }
    }
    offer_sum(0u, vec4(total_of(sums), total_of(squares), 0.0, 0.0));
    workgroupBarrier();
    if thread == 0u {
        let totals = take_sum(0u);
        let factor = inverseSqrt(totals.y / f32(params.columns) + params.epsilon);
        self_store(group.y, group.x, totals.x * factor);
    }
}
