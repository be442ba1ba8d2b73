//! Perplexity and divergence, against sums over whole tables of logits.

use kvern::CacheType::*;
use kvern::Scorer;

use crate::support::*;

/// The log-probabilities of the predictions that are scored: the second half, without the last.
fn scored_rows(logits: &[f32]) -> Vec<Vec<f64>> {
    let rows = logits.chunks(320).take(303).skip(152).map(|row| {
        let log_sum = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| f64::from(logit) - log_sum).collect()
    });
    rows.collect()
}

#[test]
fn perplexity_is_that_of_transformers_over_each_second_half() {
    let (tokens, logits) = expected();
    let rows = scored_rows(&logits);
    let loss: f64 = rows.iter().zip(&tokens[153..]).map(|(row, &next)| -row[next as usize]).sum();
    let wanted = (loss / 151.0).exp();

    let mut scorer = Scorer::new(&tiny_model(), cpu(), &options(F16, F16), true).unwrap();
    for chunks in 1..=2 {
        let scores = scorer.score(&tokens).unwrap();
        assert_eq!(scores.tokens, chunks * 151);
        assert!((scores.perplexity / wanted - 1.0).abs() < 1e-3, "{scores:?}, not {wanted}");
        let comparison = scores.comparison.unwrap();
        assert_eq!((comparison.p99_divergence, comparison.same_top_token), (0.0, 1.0));
    }
    assert!(scorer.score(&tokens[..2]).is_err());
}

#[test]
fn divergence_is_measured_from_the_f16_cache() {
    let (model, (tokens, _)) = (tiny_model(), expected());
    let [exact, coded] = [F16, Tbq3_0].map(|ty| {
        let (mut session, sequence) = start(&model, cpu(), &options(ty, ty));
        scored_rows(&all_logits(&mut session, sequence, &tokens, 512))
    });
    let divergence = |(p, q): (&Vec<f64>, &Vec<f64>)| -> f64 {
        p.iter().zip(q).map(|(p, q)| p.exp() * (p - q)).sum()
    };
    let mut divergences: Vec<_> = exact.iter().zip(&coded).map(divergence).collect();
    divergences.sort_by(f64::total_cmp);
    let top = |row: &Vec<f64>| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let agreeing = exact.iter().zip(&coded).filter(|(p, q)| top(p) == top(q)).count();

    let mut scorer = Scorer::new(&model, cpu(), &options(Tbq3_0, Tbq3_0), true).unwrap();
    let found = scorer.score(&tokens).unwrap().comparison.unwrap();
    for (found, wanted) in [
        (found.mean_divergence, divergences.iter().sum::<f64>() / 151.0),
        (found.p99_divergence, divergences[149]),
        (found.same_top_token, agreeing as f64 / 151.0),
    ] {
        assert!((found / wanted - 1.0).abs() < 0.03, "{found}, not {wanted}");
    }
}
