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
    /// What each backend of this build runs on any device that it opens. It is the same on every machine.
    pub fn of_backends() -> Result<Self> {
        let cpu = Device::open(&DeviceChoice::Cpu, Some(1))?;
        let rows = support::matrix(&[
            &|program, op| cpu.backend().supports(program, op),
            #[cfg(feature = "wgpu")]
            &kvern_wgpu::supports_everywhere,
            #[cfg(feature = "cuda")]
            &kvern_cuda::supports_everywhere,
        ])?;
        let columns = vec![
            "CPU".into(),
            #[cfg(feature = "wgpu")]
            "wgpu".into(),
            #[cfg(feature = "cuda")]
            "CUDA".into(),
        ];
        Ok(Self { columns, rows })
    }

    /// What one device runs.
    pub fn of_device(device: &Device) -> Result<Self> {
        let rows = support::matrix(&[&|program, op| device.backend().supports(program, op)])?;
        Ok(Self { columns: vec![device.info().name.clone()], rows })
    }
}
