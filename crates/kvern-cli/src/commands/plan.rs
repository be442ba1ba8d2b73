//! `kvern plan`: what a model and each cache type will take, before anything is loaded.

use std::collections::BTreeMap;

use anyhow::Result;
use kvern::{CacheType, Engine, EngineOptions, Placement};
use serde::Serialize;

use crate::flags::{Count, DraftFlags, Format, ModelFlags, RopeFlags, SessionFlags};
use crate::output::{Table, mebibytes, note, print_json};
use crate::start_up::log_placement;

#[derive(clap::Args)]
#[command(after_help = "Whichever of -ctk and -ctv is left out goes through every type.")]
pub struct Args {
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
    /// Plan for `kvern serve` with this many slots, which share the -c tokens
    #[arg(long, value_name = "N")]
    parallel: Option<usize>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    drafts: DraftFlags,
}

#[derive(Serialize)]
struct Row {
    device: String,
    type_k: &'static str,
    type_v: &'static str,
    n_ctx: usize,
    weights_bytes: u64,
    cache_bytes: u64,
    scratch_bytes: u64,
    total_bytes: u64,
    bits_per_value: f64,
    longest_context: Option<usize>,
    /// How many layers each GPU has, by its name.
    gpu_layers: BTreeMap<String, usize>,
    layers_with_experts_in_ram: usize,
    resident_experts: usize,
    is_default: bool,
    /// `yes`, `no`, `unknown`, or `with the CPU` where something has left the GPU in order to fit.
    fits: &'static str,
}

pub fn execute(args: &Args) -> Result<()> {
    let files = args.model.open_with(args.drafts.wanted())?;
    let (model, drafts) = args.drafts.load(&files, &args.model, &args.rope)?;
    let device = args.session.device()?;
    let mut options = args.session.options(&model, model.trained_context);
    options.drafts = drafts;
    // As in `run`, a context that nobody asked for need not fit the GPU whole.
    options.context = Count(args.session.ctx_size).positive();
    let (keys, values) = (args.session.cache_type_k, args.session.cache_type_v);
    let mut pairs: Vec<_> =
        CacheType::ALL.iter().map(|&ty| (keys.unwrap_or(ty), values.unwrap_or(ty))).collect();
    pairs.dedup();

    let chosen = (options.key_type, options.value_type);
    let mut chosen_placement = Placement::default();
    let mut rows = Vec::new();
    for pair in pairs {
        (options.key_type, options.value_type) = pair;
        let (plan, placement) = match args.parallel {
            None => kvern::plan_with_placement(&model, &device, &options)?,
            Some(slots) => {
                let mut sizes = EngineOptions::default();
                sizes.slots = slots;
                sizes.pool_tokens = Count(args.session.ctx_size).positive();
                let mut options = options.clone();
                options.context = None;
                Engine::plan_with_placement(&model, &device, &options, &sizes)?
            }
        };
        let uses_cpu =
            placement.gpu_layers < placement.layers || placement.layers_with_experts_in_ram > 0;
        rows.push(Row {
            device: device.info().name.clone(),
            type_k: options.key_type.name(),
            type_v: options.value_type.name(),
            n_ctx: plan.context,
            weights_bytes: plan.memory.weights,
            cache_bytes: plan.memory.cache,
            scratch_bytes: plan.memory.scratch,
            total_bytes: plan.memory.weights + plan.memory.cache + plan.memory.scratch,
            bits_per_value: plan.bits_per_value,
            longest_context: plan.longest_context,
            gpu_layers: placement.gpus.iter().cloned().collect(),
            layers_with_experts_in_ram: placement.layers_with_experts_in_ram,
            resident_experts: placement.resident_experts,
            is_default: pair == Default::default(),
            fits: match plan.longest_context {
                None => "unknown",
                Some(longest) if longest < plan.context => "no",
                Some(_) if placement.fitted_context.is_some() && uses_cpu => "with the CPU",
                Some(_) => "yes",
            },
        });
        if pair == chosen {
            chosen_placement = placement;
        }
    }
    match (args.output, rows.as_slice()) {
        (Format::Json, [only]) => print_json(only),
        (Format::Json, _) => print_json(&rows),
        (Format::Md, _) => {
            let (info, trained) = (device.info(), model.trained_context);
            let memory = info.memory_bytes.map_or("memory of unknown size".to_owned(), mebibytes);
            note!("model: {}, trained for {trained} tokens", model.name);
            note!("memory: {} has {memory}", info.name);
            log_placement(&model, &device, &chosen_placement);
            print_table(&rows)
        }
    }
}

fn print_table(rows: &[Row]) -> Result<()> {
    let table = Table::start([
        ("type_k", -8),
        ("type_v", -8),
        ("context", 0),
        ("bits", 5),
        ("weights", 11),
        ("cache", 11),
        ("scratch", 10),
        ("total", 11),
        ("longest context", 0),
        ("fits", -12),
        ("", -7),
    ])?;
    rows.iter().try_for_each(|row| {
        table.row([
            row.type_k.to_owned(),
            row.type_v.to_owned(),
            row.n_ctx.to_string(),
            format!("{:.2}", row.bits_per_value),
            mebibytes(row.weights_bytes),
            mebibytes(row.cache_bytes),
            mebibytes(row.scratch_bytes),
            mebibytes(row.total_bytes),
            row.longest_context.map_or("unknown".to_owned(), |tokens| tokens.to_string()),
            row.fits.to_owned(),
            if row.is_default { "default" } else { "" }.to_owned(),
        ])
    })
}
