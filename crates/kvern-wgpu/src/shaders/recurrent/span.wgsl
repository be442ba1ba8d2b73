// What the kernels with a state share. Each runs over the batch's spans along z.

struct Params {
    spans: u32, // where the batch lists them
}

struct Span {
    first_token: u32,
    len: u32,
    first_state: u32, // ZEROS, or one that no span ends in
    last_state: u32,
}

const ZEROS = 0xffffffffu;

var<immediate> params: Params;
var<storage> batch: array<u32>;

var<private> span: Span;

fn take_span(index: u32) {
    let at = params.spans + 4u * index;
    span = Span(batch[at], batch[at + 1u], batch[at + 2u], batch[at + 3u]);
}
