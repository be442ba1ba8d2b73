//! Which ops and types can run where.

use kvern_ops::support::{self, SupportRow};

use crate::{Device, DeviceChoice, Result};

/// A matrix of ops and types against backends or devices.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Support {
    /// A name for each answer in a row.
    pub columns: Vec<String>,
    /// One for each op and type, grouped by op.
    pub rows: Vec<SupportRow>,
}

impl Support {
    /// What each backend runs on any device that it opens. It is the same on every machine.
    pub fn of_backends() -> Result<Self> {
        let cpu = Device::open(&DeviceChoice::Cpu, Some(1))?;
        let rows = support::matrix(&[
            &|program, op| cpu.backend().supports(program, op),
            &kvern_wgpu::supports_everywhere,
            &kvern_cuda::supports_everywhere,
        ])?;
        Ok(Self { columns: vec!["CPU".into(), "wgpu".into(), "CUDA".into()], rows })
    }

    /// What one device runs.
    pub fn of_device(device: &Device) -> Result<Self> {
        let rows = support::matrix(&[&|program, op| device.backend().supports(program, op)])?;
        Ok(Self { columns: vec![device.info().name.clone()], rows })
    }
}
