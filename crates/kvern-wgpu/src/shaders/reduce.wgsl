// Sums and maxima over a workgroup, for subgroups of any width from 4 up.
//
// A kernel offers its values, passes a barrier, and takes the result, so that several reductions
// can share one barrier. A channel can be offered again after one more barrier.

const CHANNELS = 3u;

var<private> subgroup: u32;
var<private> subgroups: u32;
var<private> member: u32; // of its subgroup
var<workgroup> offers: array<array<vec4<f32>, THREADS / 4u>, CHANNELS>;

// A kernel lists these built-in values one by one. For a struct of them, naga writes HLSL that does
// not compile.
fn take_place(thread_id: u32, subgroup_id: u32, subgroup_count: u32, member_id: u32) {
    thread = thread_id;
    subgroup = subgroup_id;
    subgroups = subgroup_count;
    member = member_id;
}

fn offer_sum(channel: u32, value: vec4<f32>) {
    offers[channel][subgroup] = subgroupAdd(value);
}

fn offer_max(channel: u32, value: vec4<f32>) {
    offers[channel][subgroup] = subgroupMax(value);
}

fn take_sum(channel: u32) -> vec4<f32> {
    var sum = offers[channel][0];
    for (var i = 1u; i < subgroups; i++) {
        sum += offers[channel][i];
    }
    return sum;
}

fn take_max(channel: u32) -> vec4<f32> {
    var largest = offers[channel][0];
    for (var i = 1u; i < subgroups; i++) {
        largest = max(largest, offers[channel][i]);
    }
    return largest;
}
