// For a few tokens: the gate and up matvecs of each token's experts, in one dispatch. Along x are
// the slots and their runs of hidden values, and along y the tokens.
//
// A slot's hidden values are multiplied by its weight, and left in a row of HIDDEN_PITCH vectors
// in the form that its down matrix takes.

struct Params {
    routed_gate_part: Stack,
    routed_up_part: Stack,
    shared_gate_part: Stack,
    shared_up_part: Stack,
    tokens: u32,
    epsilon: f32,
}

var<immediate> params: Params;
var<storage> routes: array<Route>; // [tokens][SLOTS]

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) index: u32, @builtin(workgroup_id) group: vec3<u32>) {
    thread = index;
    copy_grids();
    if each_owns(group.x) { each_hidden(group.x - EACH_FIRST_GROUP, group.y); }
}
