//! Each stage of sampling, by the frequencies that it gives.

use kvern::{Sampler, SamplerOptions};

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

/// A sampler with every stage off, and then `change`.
fn sampler(change: impl Fn(&mut SamplerOptions)) -> kvern::Result<Sampler> {
    let mut options = SamplerOptions::default();
    (options.temperature, options.top_k, options.top_p, options.min_p) = (1.0, 0, 1.0, 0.0);
    options.seed = Some(7);
    change(&mut options);
    Sampler::new(options)
}

#[track_caller]
fn assert_draws(change: impl Fn(&mut SamplerOptions), weights: [f32; 5]) {
    const DRAWS: usize = 20_000;
    let (mut sampler, mut counts) = (sampler(change).unwrap(), [0; 5]);
    for _ in 0..DRAWS {
        counts[sampler.sample(&PROBABILITIES.map(f32::ln), &[]).unwrap() as usize] += 1;
    }
    for (count, weight) in counts.into_iter().zip(weights) {
        let (found, wanted) = (count as f32 / DRAWS as f32, weight / weights.iter().sum::<f32>());
        // Four standard deviations.
        assert!((found - wanted).abs() < 0.015 && (count == 0) == (weight == 0.0), "{counts:?}");
    }
}

#[test]
fn the_temperature_raises_probabilities_to_a_power() {
    assert_draws(|_| {}, PROBABILITIES);
    assert_draws(|options| options.temperature = 0.5, PROBABILITIES.map(|p| p * p));
    assert_draws(|options| options.temperature = 0.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_draws(|options| options.temperature = 1e-40, [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn each_filter_keeps_the_right_tokens() {
    assert_draws(|options| options.top_k = 2, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_draws(|options| options.top_k = usize::MAX, PROBABILITIES);
    assert_draws(|options| options.top_p = 0.8, [0.0, 0.4, 0.0, 0.3, 0.15]);
    assert_draws(|options| options.top_p = 0.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_draws(|options| options.min_p = 0.2, [0.1, 0.4, 0.0, 0.3, 0.15]);
    assert_draws(|options| options.min_p = 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_draws(|options| options.banned = vec![1, 999], [0.1, 0.0, 0.05, 0.3, 0.15]);
}

#[test]
fn stages_run_in_order() {
    // Among the three that top-k leaves, two reach 0.8.
    assert_draws(|o| (o.top_k, o.top_p) = (3, 0.8), [0.0, 0.4, 0.0, 0.3, 0.0]);
    // Top-p counts the tokens that min-p goes on to drop.
    assert_draws(|o| (o.top_p, o.min_p) = (0.8, 0.3), [0.0, 0.4, 0.0, 0.3, 0.15]);
    // The filters see the probabilities from before the temperature.
    assert_draws(|o| (o.min_p, o.temperature) = (0.5, 1e6), [0.0, 1.0, 0.0, 1.0, 0.0]);
}

#[test]
fn a_recent_token_is_penalised_once() {
    let mut sampler =
        sampler(|o| (o.temperature, o.repeat_penalty, o.repeat_last_n) = (0.0, 2.0, 3)).unwrap();
    let mut choose = |logits: [f32; 2], history: &[u32]| sampler.sample(&logits, history).unwrap();
    assert_eq!(choose([3.0, 2.0], &[0]), 1);
    assert_eq!(choose([-1.0, -1.5], &[0]), 1);
    assert_eq!(choose([5.0, 2.0], &[0, 0, 0]), 0);
    assert_eq!(choose([3.0, 2.0], &[0, 9, 9, 9]), 0);
}

#[test]
fn presence_counts_once_frequency_each_time_and_a_bias_revives_nothing() {
    let choose = |change: fn(&mut SamplerOptions), logits: [f32; 2]| {
        let greedy = |options: &mut SamplerOptions| {
            options.temperature = 0.0;
            change(options);
        };
        sampler(greedy).unwrap().sample(&logits, &[0, 7, 0, 0]).unwrap()
    };
    assert_eq!(choose(|options| options.presence_penalty = 1.0, [0.9, 0.0]), 1);
    assert_eq!(choose(|options| options.presence_penalty = 1.0, [1.1, 0.0]), 0);
    assert_eq!(choose(|options| options.frequency_penalty = 1.0, [2.9, 0.0]), 1);
    assert_eq!(choose(|options| options.frequency_penalty = 1.0, [3.1, 0.0]), 0);
    assert_eq!(choose(|options| options.bias = vec![(1, 2.0)], [1.9, 0.0]), 1);
    assert_eq!(choose(|options| options.bias = vec![(1, f32::MAX)], [0.0, f32::NEG_INFINITY]), 0);
}

#[test]
fn top_k_of_a_large_vocabulary_is_that_of_a_full_sort() {
    let mut random = fastrand::Rng::with_seed(1);
    // Few distinct values, so that ties lie across the cut.
    let logits: Vec<_> = (0..128_256).map(|_| random.u32(..10_000) as f32 * 1e-6).collect();
    let mut sorted: Vec<_> = (0..logits.len() as u32).collect();
    sorted.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    sorted.truncate(20);
    sorted.sort_unstable();

    let mut sampler = sampler(|options| options.top_k = 20).unwrap();
    let mut drawn: Vec<_> = (0..300).map(|_| sampler.sample(&logits, &[]).unwrap()).collect();
    drawn.sort_unstable();
    drawn.dedup();
    assert_eq!(drawn, sorted);
}

#[test]
fn a_seed_gives_the_same_draws_in_every_release() {
    let mut sampler = sampler(|options| options.seed = Some(0)).unwrap();
    let draws = [(); 3].map(|()| sampler.sample(&[0.0; 256], &[]).unwrap());
    // The top bytes of SplitMix64's first outputs from 0.
    assert_eq!(draws, [0xe2, 0x6e, 0x06]);
}

#[test]
fn impossible_requests_are_errors() {
    assert!(sampler(|options| options.temperature = f32::NAN).is_err());
    assert!(sampler(|options| options.top_p = 1.5).is_err());
    assert!(sampler(|options| options.min_p = -0.1).is_err());
    assert!(sampler(|options| options.repeat_penalty = 0.0).is_err());
    assert!(sampler(|options| options.banned = vec![0]).unwrap().sample(&[1.0], &[]).is_err());
    assert!(sampler(|_| {}).unwrap().sample(&[], &[]).is_err());
}

#[test]
fn typical_sampling_and_xtc_may_drop_the_likeliest_token() {
    // The mean surprise is 1.39, and the tokens' own are 2.30, 0.92, 3.00, 1.20 and 1.90.
    assert_draws(|options| options.typical_p = 0.2, [0.0, 0.0, 0.0, 0.3, 0.0]);
    assert_draws(|options| options.typical_p = 0.8, [0.0, 0.4, 0.0, 0.3, 0.15]);
    assert_draws(
        |it| (it.xtc_probability, it.xtc_threshold) = (1.0, 0.12),
        [0.1, 0.0, 0.05, 0.0, 0.15],
    );
    assert_draws(|it| (it.xtc_probability, it.xtc_threshold) = (1.0, 0.35), PROBABILITIES);
    let halves = [0.1 + 0.1 / 0.6, 0.4, 0.05 + 0.05 / 0.6, 0.3 + 0.3 / 0.6, 0.15 + 0.15 / 0.6];
    assert_draws(|it| (it.xtc_probability, it.xtc_threshold) = (0.5, 0.2), halves);
    assert_draws(|it| (it.typical_p, it.temperature) = (0.2, 0.0), [0.0, 0.0, 0.0, 1.0, 0.0]);
}

#[test]
fn top_n_sigma_keeps_what_lies_within_so_many_deviations() {
    // The logits' standard deviation is 0.748, and they lie 1.39, 0, 2.08, 0.29 and 0.98 below the best.
    assert_draws(|options| options.top_n_sigma = 1.0, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_draws(|options| options.top_n_sigma = 2.0, [0.1, 0.4, 0.0, 0.3, 0.15]);
}

#[test]
fn dry_lowers_each_token_by_the_longest_repetition_that_it_would_extend() {
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..2000 {
        let history = Vec::from_iter((0..random.usize(..40)).map(|_| random.u32(..3)));
        let logits = [(); 3].map(|()| 4.0 * random.f32());
        let recent = &history[history.len().saturating_sub(24)..];
        let penalised = |token: u32| {
            let extends = |length: &usize| {
                let longer = [&recent[recent.len() - length..], &[token]].concat();
                recent.windows(length + 1).any(|earlier| earlier == longer)
            };
            let longest = (2..recent.len()).rfind(extends);
            logits[token as usize]
                - longest.map_or(0.0, |length| 0.8 * 1.75_f32.powi(length as i32 - 2))
        };
        let expected = (0..3).max_by(|&a, &b| penalised(a).total_cmp(&penalised(b)));
        let mut dry =
            sampler(|it| (it.temperature, it.dry_multiplier, it.dry_last_n) = (0.0, 0.8, 24))
                .unwrap();
        assert_eq!(dry.sample(&logits, &history).ok(), expected, "{history:?}");
    }
}
