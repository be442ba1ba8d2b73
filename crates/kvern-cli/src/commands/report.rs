//! `kvern report`: a device, whether its kernels are right, and their speed, for pasting into an issue.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use kvern::ops::conformance::{self, Outcome};
use kvern::ops::{Backend, perf};
use kvern::{Device, DeviceChoice, OpKind};

use crate::output::{Table, note, print_line};

/// The starts of the parameters of the cases that are timed: what decoding and prefill spend most on.
const TIMED: [(OpKind, &[&str]); 2] = [
    (OpKind::Matmul, &["type=Q4_K,", "type=Q6_K,", "type=Q8_0,"]),
    (OpKind::Attention, &["type=kv4,", "type=f16,", "type=tbq4_0,"]),
];

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, gpu (which accepts a software adapter), or a name from `kvern devices`
    #[arg(long, value_name = "DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// Leave out the speed
    #[arg(long)]
    no_speed: bool,
}

pub fn execute(args: &Args) -> Result<()> {
    let device = Device::open(&args.device, None)?;
    let (backend, info) = (device.backend(), device.info());
    let (version, system, processor) =
        (env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH);
    print_line(&format!("## kvern {version} on {system}, {processor}\n"))?;
    super::devices::execute()?;
    let driver = backend.driver().description;
    print_line(&format!("\n### {} ({}), driver: {driver}\n", info.name, info.description))?;
    let failed = print_conformance(backend)?;
    if !args.no_speed {
        print_line("")?;
        print_speed(backend)?;
    }
    ensure!(failed == 0, "{failed} cases failed on {}", info.name);
    Ok(())
}

/// Returns how many cases failed.
fn print_conformance(backend: &dyn Backend) -> Result<usize> {
    let mut cases: BTreeMap<OpKind, Vec<_>> = BTreeMap::new();
    for case in conformance::cases().into_iter().filter(|case| case.is_essential()) {
        cases.entry(case.op).or_default().push(case);
    }
    let table = Table::start([("op", -17), ("passed", 6), ("failed", 6), ("not supported", 1)])?;
    let mut failures = Vec::new();
    for (op, cases) in cases {
        let mut counts = [0; 3];
        for case in cases {
            match case.run(backend) {
                Outcome::Passed => counts[0] += 1,
                Outcome::Failed(reason) => {
                    counts[1] += 1;
                    failures.push(format!("- `{case}`: {reason}"));
                }
                Outcome::Unsupported(_) => counts[2] += 1,
            }
        }
        let [passed, failed, unsupported] = counts.map(|count| count.to_string());
        table.row([op.name(), &passed, &failed, &unsupported])?;
    }
    if !failures.is_empty() {
        print_line(&format!("\n{}", failures.join("\n")))?;
    }
    Ok(failures.len())
}

fn print_speed(backend: &dyn Backend) -> Result<()> {
    let is_timed = |case: &perf::PerfCase| {
        let starts = TIMED.iter().filter(|(op, _)| *op == case.op).flat_map(|(_, starts)| *starts);
        starts.into_iter().any(|start| case.name.starts_with(start))
    };
    let table = Table::start([("op", -17), ("parameters", -38), ("µs", 12), ("GB/s", 8)])?;
    for case in perf::cases().into_iter().filter(is_timed) {
        match case.measure(backend) {
            Ok(found) => {
                let micros = format!("{:.1}", found.time.as_secs_f64() * 1e6);
                let rate = format!("{:.1}", found.gigabytes_per_second());
                table.row([case.op.name(), &case.name, &micros, &rate])?;
            }
            Err(reason) => note!("not measured: {case}: {reason}"),
        }
    }
    Ok(())
}
