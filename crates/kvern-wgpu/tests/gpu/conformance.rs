//! The cases that every backend must pass.

use std::process::Command;
use std::sync::Mutex;

use kvern_formats::CacheType;
use kvern_ops::conformance::{Case, Outcome, assert_all_pass, cases, vector_cases};
use kvern_ops::{Backend, DeviceKind, Result};
use kvern_wgpu::WgpuBackend;

use crate::{announce, backends, on_each_backend};

/// Most of the time goes on compiling shaders. lavapipe does that on one thread for each device,
/// so each worker opens its own.
fn assert_all_pass_in_parallel(backend: &dyn Backend, cases: Vec<Case>) {
    assert!(!cases.is_empty());
    let (queue, failures) = (Mutex::new(cases), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().pop();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(4) {
            scope.spawn(|| {
                let own = WgpuBackend::open(&backend.info().name).unwrap();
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

/// A software adapter takes seconds to compile attention for each pair of cache types and each shape
/// of head. So it takes every type at one shape, and a sample of the other pairs and shapes.
fn sampled(mut cases: Vec<Case>) -> Vec<Case> {
    const SAMPLE: [&str; 9] = [
        "k=kv4,v=kv4,heads=8,kv_heads=2,head_size=128,",
        "k=kv4,v=kv4,heads=2,kv_heads=1,head_size=256,",
        "k=kv4,v=kv4,heads=7,kv_heads=1,head_size=100,",
        "k=tbq4_k,v=tbq4_k,heads=4,kv_heads=2,head_size=96,",
        "k=tbq3_0,v=tbq3_0,heads=40,kv_heads=2,head_size=16,",
        "k=q8_0,v=q8_0,heads=6,kv_heads=3,head_size=80,",
        "k=f16,v=f16,heads=2,kv_heads=1,head_size=512,",
        "k=kv4,v=tbq4_0,",
        "k=f32,v=kv2,",
    ];
    let usual = CacheType::ALL.iter().map(|ty| format!("k={ty},v={ty},heads=9,kv_heads=3,"));
    let kept: Vec<_> = usual.chain(SAMPLE.map(String::from)).collect();
    for start in &kept {
        assert!(cases.iter().any(|case| case.name.starts_with(start)), "no case is {start}");
    }
    cases.retain(|case| {
        !case.name.contains(",v=") || kept.iter().any(|start| case.name.starts_with(start))
    });
    cases
}

#[test]
fn the_cases_pass() {
    for backend in backends() {
        let takes_all = backend.info().kind != DeviceKind::SoftwareGpu
            || std::env::var_os("KVERN_ALL_CASES").is_some();
        assert_all_pass_in_parallel(&backend, if takes_all { cases() } else { sampled(cases()) });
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
    let is_lavapipe = |backend: &dyn Backend| {
        backend.info().kind == DeviceKind::SoftwareGpu
            && backend.info().description.starts_with("llvmpipe")
    };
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
