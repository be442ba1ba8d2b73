//! The backend on every adapter of this machine.
//!
//! With no adapter the tests say that they were skipped, or fail if `KVERN_REQUIRE_GPU` is set.

mod conformance;
mod experts;
mod layer;
mod memory;
mod model;

use std::io::Write;

use kvern_ops::{Error, Result};
use kvern_wgpu::{WgpuBackend, adapters};

/// Says something that the test harness would otherwise hide.
fn announce(message: &str) {
    let thread = std::thread::current();
    let _ = writeln!(std::io::stderr(), "{}: {message}", thread.name().unwrap_or("a GPU test"));
}

/// Every adapter that has what the kernels need.
fn backends() -> Vec<WgpuBackend> {
    let opened = adapters().into_iter().filter_map(|info| match WgpuBackend::open(&info.name) {
        Err(Error::Unsupported(reason)) => {
            announce(&format!("SKIPPED, as {reason}"));
            None
        }
        opened => Some(opened.expect("a listed adapter opens")),
    });
    let backends: Vec<_> = opened.collect();
    if backends.is_empty() {
        let is_required = std::env::var_os("KVERN_REQUIRE_GPU").is_some();
        assert!(!is_required, "KVERN_REQUIRE_GPU is set, and there is no usable GPU adapter");
        announce("SKIPPED, as there is no usable GPU adapter");
    }
    backends
}

fn on_each_backend(test: impl Fn(&WgpuBackend) -> Result<()>) -> Result<()> {
    backends().iter().try_for_each(test)
}

#[test]
fn an_unknown_name_is_refused_with_the_known_ones() {
    let Err(Error::Invalid(message)) = WgpuBackend::open("Glide0") else {
        panic!("the name was not refused");
    };
    assert!(message.contains("Glide0"), "{message}");
    assert!(adapters().iter().all(|info| message.contains(&info.name)), "{message}");
}
