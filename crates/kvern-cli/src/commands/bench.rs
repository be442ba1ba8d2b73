//! `kvern bench`: tokens a second, by llama-bench's method and under its field names.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvern::{CacheType, Device, Model, ModelFiles, SequenceId, Session, SessionOptions};
use serde::Serialize;

use crate::flags::{
    Count, Format, NO_MODEL, PlacementFlags, RopeFlags, UBATCH_HELP, cache_type_help,
};
use crate::hub::{self, Repository};
use crate::output::{Table, parameter_count, print_json};
use crate::start_up::log_session;

/// A GPU needs some tens of submissions to reach its pace.
const WARM_UP_TOKENS: usize = 32;
/// llama-bench's default for `-b`. Without that flag, a record names it unless the step is larger.
const LLAMA_BENCH_BATCH: usize = 2048;

#[derive(clap::Args)]
#[command(after_help = "A flag that shows `,...` takes a list, and every combination is measured.")]
pub struct Args {
    /// GGUF files or Hugging Face folders; they need no vocabulary
    #[arg(short, long, value_name = "PATH,...", value_delimiter = ',')]
    model: Vec<PathBuf>,
    /// Hugging Face repositories
    #[arg(long, value_name = "REPO[:QUANT],...", value_delimiter = ',')]
    hf_repo: Vec<Repository>,
    /// Use only what is already downloaded
    #[arg(long)]
    offline: bool,
    /// Tokens to prefill; 0 leaves that test out
    #[arg(short = 'p', long, value_name = "N,...", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Tokens to decode one at a time; 0 leaves that test out
    #[arg(short = 'n', long, value_name = "N,...", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens in the cache before the clock starts
    #[arg(short = 'd', long, value_name = "N,...", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<u32>,
    /// How many times each test is timed
    #[arg(short, long, value_name = "N", default_value = "5")]
    repetitions: NonZeroUsize,
    /// Leave out the untimed run before each test
    #[arg(long)]
    no_warmup: bool,
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',', help = cache_type_help("keys"))]
    #[arg(default_values_t = [CacheType::default()], hide_default_value = true)]
    cache_type_k: Vec<CacheType>,
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',', help = cache_type_help("values"))]
    #[arg(default_values_t = [CacheType::default()], hide_default_value = true)]
    cache_type_v: Vec<CacheType>,
    /// Other cache types for some layers, in every test, as in 0-1=f16,swa=q8_0/kv4
    #[arg(long, value_name = "LAYERS=TYPE", value_delimiter = ',')]
    cache_type_layers: Vec<kvern::LayerTypes>,
    /// An upper limit on -ub
    #[arg(short, long, value_name = "N,...", value_delimiter = ',')]
    batch_size: Vec<NonZeroUsize>,
    #[arg(long, value_name = "N,...", value_delimiter = ',', help = UBATCH_HELP)]
    ubatch_size: Vec<NonZeroUsize>,
    /// CPU threads; auto is one for each core
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', default_value = "auto")]
    threads: Vec<Count>,
    /// How to print the results
    #[arg(short, long, value_name = "FORMAT", default_value = "md")]
    output: Format,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    rope: RopeFlags,
}

/// Either `n_prompt` or `n_gen` is 0.
#[derive(Clone, Copy, Serialize)]
struct Test {
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
}

#[derive(Clone, Serialize)]
struct Setup {
    model_filename: String,
    model_type: String,
    model_size: u64,
    model_n_params: u64,
    devices: String,
    device_description: String,
    n_gpu_layers: usize,
    n_threads: usize,
    n_batch: usize,
    n_ubatch: usize,
    type_k: &'static str,
    type_v: &'static str,
}

#[derive(Serialize)]
struct Record {
    #[serde(flatten)]
    setup: Setup,
    #[serde(flatten)]
    test: Test,
    avg_ns: u64,
    stddev_ns: u64,
    avg_ts: f64,
    stddev_ts: f64,
    samples_ns: Vec<u64>,
    samples_ts: Vec<f64>,
}

pub fn execute(args: &Args) -> Result<()> {
    let tests = args.tests();
    ensure!(!tests.is_empty(), "there is nothing to measure: give -p or -n a count above 0");
    let mut paths = args.model.clone();
    for repository in &args.hf_repo {
        paths.push(hub::fetch(repository, hub::Wanted::Model, args.offline)?);
    }
    ensure!(!paths.is_empty(), NO_MODEL);
    // A bad path should not wait for the measurements before it.
    paths.iter().try_for_each(|path| args.rope.load(&ModelFiles::open(path)?).map(drop))?;

    let (mut table, mut records) = (None, Vec::new());
    for path in &paths {
        let model = args.rope.load(&ModelFiles::open(path)?)?;
        for &threads in &args.threads {
            let device = args.placement.open(threads)?;
            measure_model(args, &tests, path, &model, &device, |record| match args.output {
                Format::Md => print_row(&mut table, &record),
                Format::Json => {
                    records.push(record);
                    Ok(())
                }
            })?;
        }
    }
    if args.output == Format::Json { print_json(&records) } else { Ok(()) }
}

impl Args {
    /// Grouped by depth, so that each depth is filled once.
    fn tests(&self) -> Vec<Test> {
        let prefills = self.n_prompt.iter().map(|&count| (count as usize, 0));
        let decodes = self.n_gen.iter().map(|&count| (0, count as usize));
        let kinds: Vec<_> = prefills.chain(decodes).filter(|&kind| kind != (0, 0)).collect();
        let tests = pairs(&self.n_depth, &kinds);
        tests
            .map(|(depth, (n_prompt, n_gen))| Test { n_prompt, n_gen, n_depth: depth as usize })
            .collect()
    }
}

fn pairs<A: Copy, B: Copy>(outer: &[A], inner: &[B]) -> impl Iterator<Item = (A, B)> {
    outer.iter().flat_map(move |&a| inner.iter().map(move |&b| (a, b)))
}

/// The sizes to measure, where `None` stands for the default.
fn choices(given: &[NonZeroUsize]) -> Vec<Option<NonZeroUsize>> {
    if given.is_empty() { vec![None] } else { given.iter().copied().map(Some).collect() }
}

fn measure_model(
    args: &Args,
    tests: &[Test],
    path: &Path,
    model: &Model,
    device: &Device,
    mut report: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    let lengths = tests.iter().map(|test| test.n_depth + test.n_prompt + test.n_gen);
    let context = lengths.max().unwrap_or(1);
    for (batch, ubatch) in pairs(&choices(&args.batch_size), &choices(&args.ubatch_size)) {
        for (key_type, value_type) in pairs(&args.cache_type_k, &args.cache_type_v) {
            let mut options = args.placement.options(model, context, batch, ubatch);
            (options.key_type, options.value_type) = (key_type, value_type);
            options.layer_types.clone_from(&args.cache_type_layers);
            let mut bench = Bench::new(model, device, &options)?;
            log_session(model, device, &options, &bench.session);
            // A record names the default step even where its test is too short to fill one.
            let n_ubatch = ubatch.map_or(
                bench.session.step_tokens().max(SessionOptions::default().step_tokens),
                NonZeroUsize::get,
            );
            let n_batch = batch.map_or(n_ubatch.max(LLAMA_BENCH_BATCH), NonZeroUsize::get);
            let setup = Setup {
                model_filename: path.display().to_string(),
                model_type: describe(model),
                model_size: model.weight_bytes(),
                model_n_params: model.parameters(),
                devices: device.info().name.clone(),
                device_description: device.info().description.clone(),
                n_gpu_layers: bench.session.placement().gpu_layers,
                n_threads: device.threads(),
                n_batch,
                n_ubatch,
                type_k: key_type.name(),
                type_v: value_type.name(),
            };
            for &test in tests {
                // A prompt of a few tokens is over before an idle GPU has raised its clocks.
                let is_short = (1..WARM_UP_TOKENS).contains(&test.n_prompt);
                let warm_ups = if is_short { WARM_UP_TOKENS } else { 1 };
                for _ in (0..warm_ups).filter(|_| !args.no_warmup) {
                    bench.time(Test { n_gen: test.n_gen.min(WARM_UP_TOKENS), ..test })?;
                }
                let times = (0..args.repetitions.get()).map(|_| bench.time(test));
                report(Record::new(setup.clone(), test, &times.collect::<Result<Vec<_>>>()?))?;
            }
        }
    }
    Ok(())
}

/// The family, the size, and the type of the feed-forward weights, which are most of a model.
fn describe(model: &Model) -> String {
    let size = parameter_count(model.parameters());
    format!("{} {size} {}", model.architecture, model.layers[0].feed_forward.up.ty())
}

/// One sequence of random tokens, whose cache is kept from one test to the next.
struct Bench {
    session: Session,
    sequence: SequenceId,
    tokens: Vec<u32>,
}

impl Bench {
    fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        let mut session = Session::new(model, device, options)?;
        let (sequence, context) = (session.add_sequence()?, session.context());
        // llama-bench too allocates its cache before the clock starts.
        session.reserve(sequence, context)?;
        let mut random = fastrand::Rng::with_seed(0);
        let tokens = (0..context).map(|_| random.usize(..model.vocab_size) as u32).collect();
        Ok(Self { session, sequence, tokens })
    }

    fn time(&mut self, Test { n_prompt, n_gen, n_depth }: Test) -> Result<Duration> {
        let (session, sequence) = (&mut self.session, self.sequence);
        session.truncate(sequence, n_depth)?;
        let (filled, timed) = self.tokens[..n_depth + n_prompt + n_gen].split_at(n_depth);
        let missing = &filled[session.tokens(sequence)?.len()..];
        if !missing.is_empty() {
            session.feed(sequence, missing)?;
        }
        session.reserve(sequence, n_depth + timed.len())?;

        // Each feed returns once its logits are back on the host.
        let started = Instant::now();
        for tokens in timed.chunks(n_prompt.max(1)) {
            session.feed(sequence, tokens)?;
        }
        Ok(started.elapsed())
    }
}

impl Record {
    fn new(setup: Setup, test: Test, times: &[Duration]) -> Self {
        let tokens = (test.n_prompt + test.n_gen) as f64;
        let samples_ns: Vec<_> = times.iter().map(|time| time.as_nanos() as u64).collect();
        let samples_ts: Vec<_> = times.iter().map(|time| tokens / time.as_secs_f64()).collect();
        let (avg_ns, stddev_ns) = mean_and_deviation(samples_ns.iter().map(|&ns| ns as f64));
        let (avg_ts, stddev_ts) = mean_and_deviation(samples_ts.iter().copied());
        let (avg_ns, stddev_ns) = (avg_ns as u64, stddev_ns as u64);
        Self { setup, test, avg_ns, stddev_ns, avg_ts, stddev_ts, samples_ns, samples_ts }
    }
}

fn mean_and_deviation(samples: impl ExactSizeIterator<Item = f64> + Clone) -> (f64, f64) {
    let count = samples.len() as f64;
    let mean = samples.clone().sum::<f64>() / count;
    let squares: f64 = samples.map(|sample| (sample - mean).powi(2)).sum();
    (mean, (squares / (count - 1.0).max(1.0)).sqrt())
}

/// The header waits for the first row, so that the start-up log does not come between them.
fn print_row(table: &mut Option<Table>, record: &Record) -> Result<()> {
    let Record { setup, test, .. } = record;
    let table = match table {
        Some(table) => table,
        None => table.insert(Table::start([
            ("model", -20),
            ("device", -8),
            ("threads", 0),
            ("n_batch", 0),
            ("n_ubatch", 0),
            ("type_k", 8),
            ("type_v", 8),
            ("test", 16),
            ("t/s", 18),
        ])?),
    };
    let mut name = match test.n_gen {
        0 => format!("pp{}", test.n_prompt),
        count => format!("tg{count}"),
    };
    if test.n_depth > 0 {
        name += &format!(" @ d{}", test.n_depth);
    }
    table.row([
        setup.model_type.clone(),
        setup.devices.clone(),
        setup.n_threads.to_string(),
        setup.n_batch.to_string(),
        setup.n_ubatch.to_string(),
        setup.type_k.to_owned(),
        setup.type_v.to_owned(),
        name,
        format!("{:.2} ± {:.2}", record.avg_ts, record.stddev_ts),
    ])
}
