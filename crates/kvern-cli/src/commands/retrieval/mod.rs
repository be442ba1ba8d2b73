//! `kvern retrieval`: whether a model still finds facts far back in its context, under a cache type.

mod text;

use anyhow::{Result, ensure};
use kvern::{CacheType, Input, Session, SessionOptions};
use serde::Serialize;

use self::text::{MOST_CODES, Text};
use crate::flags::{Format, ModelFlags, RopeFlags, SessionFlags};
use crate::output::{Table, print_json};
use crate::start_up::log_session;

const DEFAULT_CONTEXT: usize = 16_384;
/// The questions go through in steps of so many tokens, each of which gives logits.
const SCORED_TOKENS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    /// How many codes to hide in the text, and then ask for
    #[arg(long, value_name = "N", default_value_t = 100)]
    keys: usize,
    /// How many more to hide, which are not asked for
    #[arg(long, value_name = "N", default_value_t = 100)]
    distractors: usize,
    /// Chooses the codes and the text
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Leave out the run with an f16 cache
    #[arg(long)]
    no_baseline: bool,
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    rope: RopeFlags,
}

#[derive(Serialize)]
struct Row {
    type_k: &'static str,
    type_v: &'static str,
    n_tokens: usize,
    keys: usize,
    found: usize,
    mean_logprob: f64,
}

pub fn execute(args: &Args) -> Result<()> {
    ensure!(
        args.keys > 0 && args.keys.saturating_add(args.distractors) <= MOST_CODES,
        "--keys must be at least 1, and with --distractors at most {MOST_CODES}"
    );
    let files = args.model.open()?;
    let model = args.rope.load(&files)?;
    let mut options = args.session.options(&model, DEFAULT_CONTEXT.min(model.trained_context));
    options.step_outputs = SCORED_TOKENS;
    let mut baseline = options.clone();
    baseline.key_type = CacheType::F16;
    baseline.value_type = CacheType::F16;
    baseline.layer_types.clear();
    let mut runs = vec![options];
    if !args.no_baseline && runs[0] != baseline {
        runs.push(baseline);
    }

    let tokenizer = files.tokenizer()?;
    let device = args.session.device()?;
    let mut rows = Vec::new();
    for options in runs {
        let mut session = Session::new(&model, &device, &options)?;
        let counts = [args.keys, args.distractors];
        let text = Text::new(&tokenizer, session.context(), counts, args.seed)?;
        log_session(&model, &device, &options, &session);
        rows.push(score(&mut session, &options, &text)?);
    }
    match args.output {
        Format::Json => print_json(&rows),
        Format::Md => print_table(&rows),
    }
}

/// A code is found if each of its tokens is the likeliest, so that greedy decoding would write it.
fn score(session: &mut Session, options: &SessionOptions, text: &Text) -> Result<Row> {
    let Text { tokens, answers } = text;
    let sequence = session.add_sequence()?;
    let first = answers[0].start;
    session.feed(sequence, &tokens[..first - 1])?;
    // For each token from the first answer on: whether it was the likeliest, and its log-probability.
    let mut predictions = Vec::new();
    while first + predictions.len() < tokens.len() {
        let targets = &tokens[first + predictions.len()..];
        let count = session.next_chunk(sequence, targets.len().min(SCORED_TOKENS))?;
        let inputs = &tokens[first + predictions.len() - 1..][..count];
        session.step(&[Input::new(sequence, inputs, count)])?;
        predictions.extend(session.logits().zip(targets).map(|(logits, &target)| {
            let own = logits.get(target as usize).copied().unwrap_or(f32::NEG_INFINITY);
            let highest = logits.iter().copied().fold(f32::MIN, f32::max);
            let sum: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
            (own == highest, f64::from(own - highest) - sum.ln())
        }));
    }

    let codes = answers.iter().map(|answer| &predictions[answer.start - first..answer.end - first]);
    let total: f64 = codes.clone().flatten().map(|(_, log_probability)| log_probability).sum();
    Ok(Row {
        type_k: options.key_type.name(),
        type_v: options.value_type.name(),
        n_tokens: tokens.len(),
        keys: answers.len(),
        found: codes.filter(|code| code.iter().all(|&(is_likeliest, _)| is_likeliest)).count(),
        mean_logprob: total / answers.len() as f64,
    })
}

fn print_table(rows: &[Row]) -> Result<()> {
    let columns =
        [("type_k", -8), ("type_v", -8), ("tokens", 8), ("found", 12), ("log-probability", 15)];
    let table = Table::start(columns)?;
    rows.iter().try_for_each(|row| {
        let tokens = row.n_tokens.to_string();
        let found = format!("{} of {}", row.found, row.keys);
        table.row([row.type_k, row.type_v, &tokens, &found, &format!("{:.3}", row.mean_logprob)])
    })
}
