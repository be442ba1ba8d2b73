//! `kvern devices`: what `--device` can name.

use anyhow::Result;
use kvern::{Device, DeviceKind};

use crate::output::Table;

pub fn execute() -> Result<()> {
    let devices = Device::list()?;
    let widest = devices.iter().map(|info| info.description.len()).max().unwrap_or(0);
    let table = Table::start([
        ("name", -12),
        ("kind", -14),
        ("memory", 9),
        ("shares host memory", -1),
        ("description", -(widest as isize)),
    ])?;
    for info in &devices {
        let kind = match info.kind {
            DeviceKind::Cpu => "CPU",
            DeviceKind::DiscreteGpu => "discrete GPU",
            DeviceKind::IntegratedGpu => "integrated GPU",
            DeviceKind::SoftwareGpu => "software GPU",
            _ => "other",
        };
        let gibibytes = info.memory_bytes.map(|bytes| bytes as f64 / f64::from(1 << 30));
        let memory = gibibytes.map_or("unknown".to_owned(), |size| format!("{size:.1} GiB"));
        let shares = if info.shares_host_memory { "yes" } else { "no" };
        table.row([&info.name, kind, &memory, shares, &info.description])?;
    }
    Ok(())
}
