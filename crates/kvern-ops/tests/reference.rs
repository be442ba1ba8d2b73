//! The reference against the known answers, and the bounds of the cases against the reference.

use kvern_formats::{CacheType, WeightType};
use kvern_ops::conformance::{Case, assert_all_pass, cases, vector_cases};
use kvern_ops::{OpKind, Reference};

#[test]
fn the_reference_gives_the_known_answers() {
    let cases =
        vector_cases(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/vectors")).unwrap();
    assert_eq!(cases.len(), 7 * 3 + 2);
    assert_all_pass(&Reference::default(), cases);
}

#[test]
fn the_reference_loses_no_more_than_each_format_may() {
    // The other cases would only compare the reference with itself.
    let stores = |case: &Case| matches!(case.op, OpKind::SetRows | OpKind::Cpy);
    let cases = cases().into_iter().filter(|case| stores(case) || case.name.contains("Offset"));
    assert_all_pass(&Reference::default(), cases);
}

#[test]
fn the_reference_ends_alike_however_a_recurrence_is_split() {
    let ops = [OpKind::Convolve, OpKind::GatedLinearAttn, OpKind::GatedDeltaNet];
    let cases = cases().into_iter().filter(|case| case.is_essential() && ops.contains(&case.op));
    assert_all_pass(&Reference::default(), cases);
}

#[test]
fn the_essential_cases_reach_every_op_and_type() {
    let essential: Vec<_> = cases().into_iter().filter(Case::is_essential).collect();
    let assert_has = |op: OpKind, start: &str| {
        let is_wanted = |case: &Case| case.op == op && case.name.starts_with(start);
        assert!(essential.iter().any(is_wanted), "no essential case is {op}({start})");
    };
    OpKind::ALL.iter().for_each(|&op| assert_has(op, ""));
    for ty in WeightType::ALL {
        assert_has(OpKind::Embed, &format!("type={ty}"));
        for tokens in [1, 3, 37] {
            assert_has(OpKind::Matmul, &format!("type={ty},tokens={tokens},"));
        }
    }
    for ty in CacheType::ALL {
        assert_has(OpKind::SetRows, &format!("k={ty},v={ty},"));
        assert_has(OpKind::Attention, &format!("k={ty},v={ty},"));
        assert_has(OpKind::Cpy, &format!("from=f32,to={ty},"));
        assert_has(OpKind::Cpy, &format!("from={ty},"));
    }
}
