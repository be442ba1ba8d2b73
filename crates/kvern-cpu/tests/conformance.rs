//! Every instruction set that this processor has, against the reference and the known answers.
//!
//! Under an emulator, set `KVERN_EMULATED_LEVEL` to the one level that is wanted. It then takes a
//! sample of the cases, unless `KVERN_ALL_CASES` is set. An extension takes only the ops that it changes.

use std::collections::HashSet;
use std::env;

use kvern_cpu::{CpuBackend, Level};
use kvern_ops::OpKind;
use kvern_ops::conformance::{Case, assert_all_pass, cases, other_head_size_cases, vector_cases};

/// An odd number of threads, so that shares are uneven.
const THREADS: usize = 3;
/// The most [`work`] in a case that counts as small.
const EMULATED_WORK: usize = 6_000_000;
/// The levels that add to another one, and the ops in which they differ from it.
const EXTENSIONS: [&str; 5] = ["amx", "cascadelake", "avx-vnni", "skylakex", "i8mm"];
const EXTENDED_OPS: [OpKind; 4] =
    [OpKind::Matmul, OpKind::GatedMatmul, OpKind::Experts, OpKind::Attention];

fn check_each_level(cases: impl Fn() -> Vec<Case>) {
    let emulated = env::var("KVERN_EMULATED_LEVEL").ok();
    let mut levels = Level::available();
    levels.retain(|level| emulated.as_ref().is_none_or(|name| name == level.name()));
    assert!(!levels.is_empty(), "this processor does not have {emulated:?}");
    for level in levels {
        let mut cases = cases();
        if EXTENSIONS.contains(&level.name()) {
            cases.retain(|case| EXTENDED_OPS.contains(&case.op));
            if cases.is_empty() {
                continue;
            }
        }
        if emulated.is_some() && env::var_os("KVERN_ALL_CASES").is_none() {
            cases = sampled(cases);
        }
        println!("{} cases on {}", cases.len(), level.name());
        assert_all_pass(&CpuBackend::with_level(level, THREADS).unwrap(), cases);
    }
}

/// The parameters of a case that have these keys.
fn parameters<'a>(case: &'a Case, keys: &'a [&str]) -> impl Iterator<Item = &'a str> {
    let pairs = case.name.split(',').filter_map(|pair| pair.split_once('='));
    pairs.filter(|(key, _)| keys.contains(key)).map(|(_, value)| value)
}

/// A rough measure of a case's time. Products with weights are fast, so their columns do not count.
fn work(case: &Case) -> usize {
    let linear = parameters(case, &["tokens", "rows", "width", "heads", "used", "hidden"]);
    // Attention pairs each token with each other, and a recurrent state is square.
    let is_paged = case.name.contains("depth=");
    let squared = parameters(case, if is_paged { &["depth"] } else { &["head_size"] });
    let paged = parameters(case, &["head_size"]).filter(|_| is_paged);
    let factors = linear.chain(paged).chain(squared.flat_map(|factor| [factor; 2]));
    factors.map(|factor| factor.parse::<usize>().unwrap()).product()
}

/// The small cases, and the smallest of each op on each weight type and cache type.
fn sampled(mut cases: Vec<Case>) -> Vec<Case> {
    let mut covered = HashSet::new();
    cases.sort_by_key(work);
    cases.retain(|case| {
        let types = parameters(case, &["type", "k", "from", "to"]).map(String::from);
        covered.insert((case.op, Vec::from_iter(types))) || work(case) <= EMULATED_WORK
    });
    cases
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
fn experts() {
    check_each_level(|| cases_of(&[OpKind::Experts]));
}

#[test]
fn codecs() {
    check_each_level(|| cases_of(&[OpKind::SetRows, OpKind::Cpy]));
}

#[test]
fn attention() {
    check_each_level(|| cases_of(&[OpKind::Attention, OpKind::Indexer]));
}

#[test]
fn ops_on_rows() {
    check_each_level(|| {
        cases_of(&[OpKind::Norm, OpKind::Elementwise, OpKind::Rope, OpKind::Streams, OpKind::TopK])
    });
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
