// The small tables of a mixture's stacks, end to end. Each `Stack` says where its own are.

var<storage> facts: array<u32>;
