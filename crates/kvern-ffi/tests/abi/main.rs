//! The C ABI, called as C would call it.

#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "each pointer is null, a live handle, or the address of a local that outlives the call"
)]

mod contract;
mod devices;
mod earlier_headers;
mod generation;
mod refusals;
mod support;
mod text;
