//! The reference against the known answers, and the bounds of the cases against the reference.

use kvern_ops::Reference;
use kvern_ops::conformance::{assert_all_pass, cases, vector_cases};

#[test]
fn the_reference_gives_the_known_answers() {
    let cases =
        vector_cases(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/vectors")).unwrap();
    assert_eq!(cases.len(), 7 * 3 + 2);
    assert_all_pass(&Reference::default(), cases);
}

#[test]
fn the_reference_loses_no_more_than_each_format_may() {
    let cases = cases().into_iter().filter(|case| !case.name.contains("head_size=512"));
    assert_all_pass(&Reference::default(), cases);
}
