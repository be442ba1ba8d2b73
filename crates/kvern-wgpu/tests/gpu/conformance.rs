//! The cases that every backend must pass.

use std::process::Command;
use std::sync::Mutex;

use kvern_ops::conformance::{Case, Outcome, assert_all_pass, cases, vector_cases};
use kvern_ops::{Backend, DeviceKind, Result};
use kvern_wgpu::WgpuBackend;

use crate::{announce, backends, on_each_backend};

type Open = fn(&str) -> Result<WgpuBackend>;

fn is_lavapipe(backend: &dyn Backend) -> bool {
    backend.info().description.starts_with("llvmpipe")
}

/// Most of the time goes on compiling shaders. lavapipe does that on one thread for each device,
/// so each worker opens its own.
fn assert_all_pass_in_parallel(backend: &dyn Backend, open: Open, cases: Vec<Case>) {
    assert!(!cases.is_empty());
    let (queue, failures) = (Mutex::new(cases), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().pop();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(4) {
            scope.spawn(|| {
                let own = open(&backend.info().name).unwrap();
                while let Some(case) = next() {
                    let outcome = case.run(&own);
                    if outcome != Outcome::Passed {
                        failures.lock().unwrap().push(format!("{case}: {outcome:?}"));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "on {}:\n{}", backend.info().name, failures.join("\n"));
}

/// A software adapter takes seconds to compile the kernels for each new type or shape.
#[test]
fn the_cases_pass() {
    for backend in backends() {
        let takes_all = backend.info().kind != DeviceKind::SoftwareGpu
            || std::env::var_os("KVERN_ALL_CASES").is_some();
        let cases = cases().into_iter().filter(|case| takes_all || case.is_essential());
        // lavapipe stands for a discrete GPU here, and the emulated Metal for one that reads files.
        let open: Open = if is_lavapipe(&backend) {
            WgpuBackend::open_copying_weights
        } else {
            WgpuBackend::open
        };
        assert_all_pass_in_parallel(&backend, open, cases.collect());
    }
}

/// With so low a limit, attention goes a segment at a time, and each product a tile at a time.
#[test]
fn work_that_is_cut_into_slices_passes() {
    let wanted = [
        "type=Q4_K,tokens=130,rows=",
        "type=Q4_K,tokens=16,rows=128,cols=512,form=Fused",
        "k=kv3,v=kv3,heads=6,kv_heads=3,head_size=80,",
    ];
    for backend in backends() {
        let mut chosen = cases();
        chosen.retain(|case| wanted.iter().any(|start| case.name.starts_with(start)));
        assert_eq!(chosen.len(), wanted.len());
        let open: Open = |name| WgpuBackend::open_with_submission_limit(name, 100_000);
        assert_all_pass_in_parallel(&backend, open, chosen);
    }
}

#[test]
fn the_known_answers_come_out() -> Result<()> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/vectors");
    on_each_backend(|backend| vector_cases(folder).map(|cases| assert_all_pass(backend, cases)))
}

/// lavapipe takes its subgroup width from the environment, once, so this test runs itself again
/// for each width.
#[test]
fn kernels_with_subgroup_operations_pass_at_other_widths() {
    const WIDTH: &str = "LP_NATIVE_VECTOR_WIDTH";
    let Some(lavapipe) = backends().into_iter().find(|backend| is_lavapipe(backend)) else {
        return announce("SKIPPED, as lavapipe is not installed");
    };
    if let Ok(bits) = std::env::var(WIDTH) {
        let description = &lavapipe.info().description;
        assert!(description.contains(&format!("{bits} bits")), "{description} is not {bits} wide");
        let wanted = [
            "k=kv3,v=kv3,heads=6,kv_heads=3,head_size=80,",
            "type=F16,tokens=1,rows=100,cols=1091,",
            "heads=4,key_heads=2,head_size=64,sharing=Grouped,gates=Spread,",
            "type=Q4_K,tokens=37,rows=131,",
        ];
        let mut chosen = cases();
        chosen.retain(|case| wanted.iter().any(|start| case.name.starts_with(start)));
        assert_eq!(chosen.len(), wanted.len());
        return assert_all_pass(&lavapipe, chosen);
    }
    for lanes in [4, 16] {
        let output = Command::new(std::env::current_exe().unwrap())
            .arg("pass_at_other_widths")
            .env(WIDTH, (32 * lanes).to_string())
            // Mesa's cache could hand back what it compiled for another width.
            .env("MESA_SHADER_CACHE_DISABLE", "true")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && report.contains(" 1 passed"),
            "{lanes} lanes:\n{report}"
        );
    }
}
