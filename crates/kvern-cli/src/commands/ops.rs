//! `kvern ops`: testing, timing and listing a device's kernels, with no model.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};
use kvern::ops::conformance::{self, Outcome};
use kvern::ops::{self, perf};
use kvern::{Device, DeviceChoice, OpKind, Support};
use regex::Regex;

use crate::flags::Count;
use crate::output::{Table, note, print, print_line};

#[derive(Subcommand)]
pub enum Command {
    /// Compare a device's kernels with the references
    Test {
        #[command(flatten)]
        selection: Selection,
        /// Run the known-answer files in this folder instead
        #[arg(long, value_name = "DIR")]
        vectors: Option<PathBuf>,
    },
    /// Time a device's kernels on cold data
    Perf {
        #[command(flatten)]
        selection: Selection,
    },
    /// Print which ops and types each backend runs
    Support {
        /// Ask this device alone, in place of the backends in general
        #[arg(long, value_name = "DEVICE")]
        device: Option<DeviceChoice>,
        /// How to print the matrix
        #[arg(short, long, value_name = "FORMAT", default_value = "md")]
        output: MatrixFormat,
    },
}

#[derive(clap::Args)]
pub struct Selection {
    /// auto, cpu, gpu (which accepts a software adapter), or a name from `kvern devices`
    #[arg(long, value_name = "DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads; auto is one for each core
    #[arg(short, long, value_name = "N", default_value = "auto")]
    threads: Count,
    /// Only these ops
    #[arg(short, long, value_name = "OP,...", value_delimiter = ',')]
    op: Vec<OpKind>,
    /// Only the cases whose parameters match
    #[arg(short, long, value_name = "REGEX")]
    params: Option<Regex>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum MatrixFormat {
    Md,
    Csv,
}

pub fn execute(command: &Command) -> Result<()> {
    match command {
        Command::Test { selection, vectors: None } => test(
            selection,
            conformance::cases().into_iter().chain(conformance::other_head_size_cases()).collect(),
        ),
        Command::Test { selection, vectors: Some(folder) } => {
            test(selection, conformance::vector_cases(folder)?)
        }
        Command::Perf { selection } => time(selection),
        Command::Support { device, output } => print_support(device.as_ref(), *output),
    }
}

impl Selection {
    fn includes(&self, op: OpKind, parameters: &str) -> bool {
        (self.op.is_empty() || self.op.contains(&op))
            && self.params.as_ref().is_none_or(|pattern| pattern.is_match(parameters))
    }

    fn open(&self, selected_cases: usize) -> Result<Device> {
        ensure!(selected_cases > 0, "no case matches, so nothing ran: loosen -o or -p");
        let device = Device::open(&self.device, self.threads.positive())?;
        note!("device: {} ({})", device.info().name, device.info().description);
        Ok(device)
    }
}

fn test(selection: &Selection, mut cases: Vec<conformance::Case>) -> Result<()> {
    cases.retain(|case| selection.includes(case.op, &case.name));
    let device = selection.open(cases.len())?;
    let (mut passed, mut failed, mut unsupported) = (0, 0, 0);
    for case in &cases {
        // The name goes first, so that a driver that crashes leaves the culprit on the screen.
        print(&format!("{case}: "))?;
        let (count, verdict) = match case.run(device.backend()) {
            Outcome::Passed => (&mut passed, "ok".to_owned()),
            Outcome::Unsupported(reason) => (&mut unsupported, format!("not supported: {reason}")),
            Outcome::Failed(reason) => (&mut failed, format!("FAILED: {reason}")),
        };
        *count += 1;
        print_line(&verdict)?;
    }
    let name = &device.info().name;
    print_line(&format!("{name}: {passed} passed, {failed} failed, {unsupported} not supported"))?;
    ensure!(failed == 0, "{failed} cases failed on {name}: use another --device, and report them");
    ensure!(passed > 0, "{name} supports none of these cases, so nothing ran: loosen -o or -p");
    Ok(())
}

fn time(selection: &Selection) -> Result<()> {
    let mut cases = perf::cases();
    cases.retain(|case| selection.includes(case.op, &case.name));
    let device = selection.open(cases.len())?;
    let table = Table::start([("op", -17), ("parameters", -38), ("µs", 12), ("GB/s", 8)])?;
    let mut measured = 0;
    for case in &cases {
        match case.measure(device.backend()) {
            Ok(found) => {
                let micros = format!("{:.1}", found.time.as_secs_f64() * 1e6);
                let rate = format!("{:.1}", found.gigabytes_per_second());
                table.row([case.op.name(), &case.name, &micros, &rate])?;
                measured += 1;
            }
            Err(reason @ (ops::Error::Unsupported(_) | ops::Error::OutOfMemory(_))) => {
                note!("not measured: {case}: {reason}");
            }
            Err(error) => return Err(kvern::Error::from(error).into()),
        }
    }
    ensure!(measured > 0, "{} can run none of these cases: loosen -o or -p", device.info().name);
    Ok(())
}

const SUPPORT_PAGE: &str = "\
# Ops and types

Which ops each backend runs on each type. `wgpu` is Metal, Vulkan and DX12. `embed`, `matmul` and
`gated_matmul` go by weight type, and the others by cache type. An op that a GPU cannot run goes
to the CPU, and the start-up log names it. On a GPU, `gated_linear_attn` and `gated_delta_net` take
heads of 64 and 128.

`kvern ops support -o md` writes this page. Add `--device` to ask one device, and check its answers
with `kvern ops test`.

";

fn print_support(choice: Option<&DeviceChoice>, format: MatrixFormat) -> Result<()> {
    let Support { columns, rows, .. } = match choice {
        Some(choice) => Support::of_device(&Device::open(choice, Some(1))?)?,
        None => Support::of_backends()?,
    };
    let header =
        Vec::from_iter(["op", "type"].into_iter().chain(columns.iter().map(String::as_str)));
    let mut rows = rows.iter().map(|row| {
        let verdicts = row.supported.iter().map(|&runs| if runs { "yes" } else { "no" });
        Vec::from_iter([row.op.name(), row.ty].into_iter().chain(verdicts))
    });
    match format {
        MatrixFormat::Csv => {
            [header].into_iter().chain(rows).try_for_each(|row| print_line(&row.join(",")))
        }
        MatrixFormat::Md => {
            print(if choice.is_none() { SUPPORT_PAGE } else { "" })?;
            let widths = [-17, -8].into_iter().chain(std::iter::repeat(-4));
            let table = Table::start(Vec::from_iter(header.into_iter().zip(widths)))?;
            rows.try_for_each(|row| table.row(row))
        }
    }
}
