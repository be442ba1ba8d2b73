//! `kvern perplexity`: how well a model predicts a text, by llama-perplexity's method.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use kvern::{CacheType, Device, EncodeOptions, Model, Scorer, SessionOptions};
use serde::Serialize;

use crate::flags::{Count, Format, ModelFlags, RopeFlags, SessionFlags, read_without_last_newline};
use crate::output::{Table, note, print_json};
use crate::start_up::log_session;

/// llama-perplexity's, so that the two programs' figures can be compared.
const DEFAULT_CONTEXT: usize = 512;
/// The floor of the divergence is measured on so many tokens at most.
const FLOOR_TOKENS: usize = 2048;

#[derive(clap::Args)]
pub struct Args {
    /// The text. It is cut into chunks of -c tokens, and the second half of each is scored
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// The most chunks to score
    #[arg(long, value_name = "N", default_value = "all")]
    chunks: Count,
    /// Also run an f16 cache, and report how far the predictions lie from its
    #[arg(long)]
    kld: bool,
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
struct Report {
    type_k: &'static str,
    type_v: &'static str,
    n_ctx: usize,
    chunks: usize,
    scored_tokens: usize,
    ppl: f64,
    ppl_stderr: f64,
    ppl_f16: Option<f64>,
    kld_mean: Option<f64>,
    kld_p99: Option<f64>,
    kld_floor: Option<f64>,
    top1: Option<f64>,
    bits_per_value: f64,
    page_bits_per_value: f64,
}

pub fn execute(args: &Args) -> Result<()> {
    let text = read_without_last_newline(&args.file)?;
    let files = args.model.open()?;
    let (model, tokenizer) = (args.rope.load(&files)?, files.tokenizer()?);
    let options = args.session.options(&model, DEFAULT_CONTEXT);
    let context = options.context.unwrap_or(DEFAULT_CONTEXT);
    ensure!(context >= 3, "a chunk of {context} tokens has none to score: raise -c");
    let mut tokens = tokenizer.encode(&text, EncodeOptions::default().add_special(true));
    let (file, length) = (args.file.display(), tokens.len());
    ensure!(
        length >= context,
        "{file} has {length} tokens, less than one chunk of {context}: lower -c, or use a longer text"
    );
    let chunks = (length / context).min(args.chunks.positive().unwrap_or(usize::MAX));

    let device = args.session.device()?;
    let mut scorer = Scorer::new(&model, &device, &options, args.kld)?;
    log_session(&model, &device, &options, scorer.session());
    let mut last_scores = None;
    for (index, chunk) in tokens.chunks_exact_mut(context).take(chunks).enumerate() {
        if let Some(bos) = tokenizer.bos().filter(|_| tokenizer.adds_bos()) {
            chunk[0] = bos;
        }
        let scores = last_scores.insert(scorer.score(chunk)?);
        note!("chunk {} of {chunks}: perplexity {:.4} so far", index + 1, scores.perplexity);
    }
    let Some(scores) = last_scores else { bail!("no chunk was scored: raise --chunks") };
    drop(scorer);
    let scored = &tokens[..chunks * context];
    let kld_floor =
        if args.kld { floor(&model, &device, &options, scored, context)? } else { None };

    let plan = kvern::plan(&model, &device, &options)?;
    let report = Report {
        type_k: options.key_type.name(),
        type_v: options.value_type.name(),
        n_ctx: context,
        chunks,
        scored_tokens: scores.tokens,
        ppl: scores.perplexity,
        ppl_stderr: scores.perplexity_error,
        ppl_f16: scores.comparison.map(|found| found.f16_perplexity),
        kld_mean: scores.comparison.map(|found| found.mean_divergence),
        kld_p99: scores.comparison.map(|found| found.p99_divergence),
        kld_floor,
        top1: scores.comparison.map(|found| found.same_top_token),
        bits_per_value: plan.bits_per_value,
        page_bits_per_value: plan.page_bits_per_value,
    };
    match args.output {
        Format::Json => print_json(&report),
        Format::Md => print_table(&report),
    }
}

/// Products with quantised weights round their inputs, and any change in the cache rounds those anew.
/// So even an f32 cache diverges from an f16 one, by an amount that is no cache type's fault.
fn floor(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    tokens: &[u32],
    context: usize,
) -> Result<Option<f64>> {
    let (matrices, _) = model.weights();
    if matrices.iter().all(|matrix| matrix.ty().dense().is_some()) {
        return Ok(None);
    }
    note!("the weights are quantised: measuring the floor of the divergence");
    let length = context.min(FLOOR_TOKENS);
    let mut options = options.clone();
    options.key_type = CacheType::F32;
    options.value_type = CacheType::F32;
    options.layer_types.clear();
    options.context = Some(length);
    let mut scorer = Scorer::new(model, device, &options, true)?;
    let mut comparison = None;
    for chunk in tokens.chunks(context).take(FLOOR_TOKENS / length) {
        comparison = scorer.score(&chunk[..length])?.comparison;
    }
    Ok(comparison.map(|found| found.mean_divergence))
}

fn print_table(report: &Report) -> Result<()> {
    let rows = [
        ("perplexity", Some(format!("{:.4} ± {:.4}", report.ppl, report.ppl_stderr))),
        ("perplexity with an f16 cache", report.ppl_f16.map(|ppl| format!("{ppl:.4}"))),
        ("KL divergence, mean", report.kld_mean.map(|kld| format!("{kld:.6}"))),
        ("of which the weights' floor", report.kld_floor.map(|kld| format!("{kld:.6}"))),
        ("KL divergence, 99th percentile", report.kld_p99.map(|kld| format!("{kld:.6}"))),
        ("same likeliest token", report.top1.map(|share| format!("{:.2}%", 100.0 * share))),
        ("bits a value, all counted", Some(format!("{:.2}", report.bits_per_value))),
        ("bits a value, pages alone", Some(format!("{:.2}", report.page_bits_per_value))),
    ];
    let table = Table::start([("measure", -30), ("value", 20)])?;
    let mut known = rows.iter().filter_map(|(name, value)| Some([*name, value.as_deref()?]));
    known.try_for_each(|row| table.row(row))
}
