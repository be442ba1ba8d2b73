//! Kernels that a compiler has got wrong.

use std::time::SystemTime;

use kvern::{CacheType, OpKind, Result};
use kvern_ops::conformance::{Outcome, cases};
use kvern_wgpu::emulator::{command_buffers, plant_fault, pose_as_hardware};

use crate::{cpu, generator, metal, session, text};

/// Every product on cooperative matrices drops its earlier sums.
const MATRIX_FAULT: [&str; 2] = ["(d,a,b,c);", "(d,a,b,decltype(d) {});"];
/// Only attention takes powers of two.
const SOFTMAX_FAULT: [&str; 2] = ["metal::exp2(", "metal::exp(3 * "];

/// One that no earlier run has left a record of.
fn use_a_new_driver(test: &str) {
    pose_as_hardware(&format!("{test} {:?}", SystemTime::now()));
}

#[test]
#[ignore = "needs the Metal emulator"]
fn a_planted_fault_fails_a_case() {
    let name = "type=Q4_K,tokens=37,rows=131,";
    let case = cases().into_iter().find(|case| case.name.starts_with(name)).unwrap();
    assert_eq!(case.run(metal().backend()), Outcome::Passed);
    let no_barriers = ["metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);", ""];
    for [right, wrong] in [MATRIX_FAULT, no_barriers] {
        plant_fault(right, wrong);
        assert!(matches!(case.run(metal().backend()), Outcome::Failed(_)), "{right}");
    }
}

#[test]
#[ignore = "needs the Metal emulator"]
fn right_kernels_are_checked_once_and_kept() -> Result<()> {
    use_a_new_driver("right");
    let [first, second] = [(); 2].map(|()| {
        let (device, before) = (metal(), command_buffers());
        assert_eq!(session("qwen3", &device, CacheType::Kv4).unwrap().placement().fallbacks, []);
        command_buffers() - before
    });
    assert!(first > 10 * second, "{first} command buffers, and then {second}");
    Ok(())
}

#[test]
#[ignore = "needs the Metal emulator"]
fn wrong_matrices_give_way_to_plainer_kernels() -> Result<()> {
    let expected = text(&mut generator("qwen3", &cpu(), CacheType::F16)?)?;
    plant_fault(MATRIX_FAULT[0], MATRIX_FAULT[1]);
    assert_ne!(text(&mut generator("qwen3", &metal(), CacheType::F16)?)?, expected);

    use_a_new_driver("matrices");
    // The second time, the verdict is remembered.
    for _ in 0..2 {
        let mut checked = generator("qwen3", &metal(), CacheType::F16)?;
        assert_eq!(checked.session().placement().fallbacks, []);
        assert_eq!(text(&mut checked)?, expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs the Metal emulator"]
fn an_op_that_is_always_wrong_goes_to_the_cpu() -> Result<()> {
    let expected = text(&mut generator("qwen3", &cpu(), CacheType::F16)?)?;
    plant_fault(SOFTMAX_FAULT[0], SOFTMAX_FAULT[1]);
    use_a_new_driver("attention");
    for _ in 0..2 {
        let mut checked = generator("qwen3", &metal(), CacheType::F16)?;
        let fallbacks = &checked.session().placement().fallbacks;
        assert_eq!(Vec::from_iter(fallbacks.iter().map(|it| it.op)), [OpKind::Attention]);
        assert_eq!(fallbacks[0].reason, "Metal0 gets it wrong");
        assert_eq!(text(&mut checked)?, expected);
    }
    Ok(())
}
