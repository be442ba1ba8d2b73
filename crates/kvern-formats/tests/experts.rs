//! The routing rules, on cases that are worked out by hand. Every backend is tested against them.

use kvern_formats::{Matrix, Router, RoutingRule, WeightType};

fn chosen(rule: RoutingRule, logits: &[f32], used: usize) -> Vec<(usize, f32)> {
    let zeros = vec![0; 4 * logits.len()];
    let matrix = Matrix::new(WeightType::F32, logits.len(), 1, zeros.into()).unwrap();
    let mut router = Router::new(matrix, used);
    router.rule = rule;
    let mut chosen = vec![(0, 0.0); used];
    router.choose(logits, &mut chosen);
    chosen
}

#[track_caller]
fn assert_chosen(found: &[(usize, f32)], expected: &[(usize, f32)]) {
    let is_same = |(a, b): (&(usize, f32), &(usize, f32))| a.0 == b.0 && (a.1 - b.1).abs() < 1e-6;
    assert!(found.iter().zip(expected).all(is_same), "{found:?}, not {expected:?}");
}

#[test]
fn a_softmax_is_taken_over_the_chosen_logits_alone() {
    let logits = [1.0f32, 6.0, 0.5, 2.0].map(f32::ln);
    assert_chosen(&chosen(RoutingRule::Softmax, &logits, 2), &[(1, 0.75), (3, 0.25)]);
}

#[test]
fn a_choice_bias_changes_who_is_chosen_but_not_the_weights() {
    // The scores are 0.5, 0.75 and 0.25.
    let logits = [1.0f32, 3.0, 1.0 / 3.0].map(f32::ln);
    let rule = RoutingRule::Sigmoid { choice_bias: Some([0.0, 0.0, 1.0].into()), scale: 2.0 };
    assert_chosen(&chosen(rule, &logits, 2), &[(2, 0.5), (1, 1.5)]);
}

#[test]
fn ties_and_logits_that_are_not_finite_give_distinct_experts() {
    let softmax = |logits: &[f32]| chosen(RoutingRule::Softmax, logits, 2);
    assert_chosen(&softmax(&[1.0; 4]), &[(0, 0.5), (1, 0.5)]);
    assert_chosen(&softmax(&[f32::NAN; 4]), &[(0, 0.5), (1, 0.5)]);
    assert_chosen(&softmax(&[f32::NAN, 0.0, f32::INFINITY, -1.0]), &[(2, 1.0), (1, 0.0)]);
}
