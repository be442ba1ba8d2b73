//! Every instruction set that this processor has, against the reference and the known answers.

use kvern_cpu::{CpuBackend, Level};
use kvern_ops::OpKind;
use kvern_ops::conformance::{Case, assert_all_pass, cases, other_head_size_cases, vector_cases};

/// An odd number of threads, so that shares are uneven.
const THREADS: usize = 3;

fn check_each_level(cases: impl Fn() -> Vec<Case>) {
    for level in Level::available() {
        assert_all_pass(&CpuBackend::with_level(level, THREADS).unwrap(), cases());
    }
}

fn cases_of(ops: &[OpKind]) -> Vec<Case> {
    cases().into_iter().filter(|case| ops.contains(&case.op)).collect()
}

#[test]
fn ops_over_weights() {
    check_each_level(|| {
        cases_of(&[OpKind::Embed, OpKind::Matmul, OpKind::GatedMatmul, OpKind::SelectRows])
    });
}

#[test]
fn codecs() {
    check_each_level(|| cases_of(&[OpKind::SetRows, OpKind::Cpy]));
}

#[test]
fn attention() {
    check_each_level(|| cases_of(&[OpKind::Attention]));
}

#[test]
fn ops_on_rows() {
    check_each_level(|| cases_of(&[OpKind::Norm, OpKind::Elementwise]));
}

#[test]
fn recurrent_ops() {
    check_each_level(|| {
        cases_of(&[OpKind::Convolve, OpKind::GatedLinearAttn, OpKind::GatedDeltaNet])
    });
    check_each_level(other_head_size_cases);
}

#[test]
fn known_answers() {
    check_each_level(|| {
        vector_cases(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/vectors")).unwrap()
    });
}
