// Many tokens go through the experts in passes. A pass numbers its pairs of a token and one of its
// slots, token by token.

struct Params {
    first_token: u32,
    tokens: u32,
    first_slot: u32,
    slots: u32,
    width: u32, // of the stream
}

var<immediate> params: Params;
var<storage> routes: array<Route>; // [tokens][SLOTS]

// The token and the slot count from the first of the pass.
fn route_of(token: u32, slot: u32) -> Route {
    return routes[(params.first_token + token) * SLOTS + params.first_slot + slot];
}
