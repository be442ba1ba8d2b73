//! What the choice and the shape of kernels depend on, and how an adapter's are found.

use std::fmt::Display;

use kvern_ops::{Error, Result};
use wgpu::{Backend, DeviceType, Features};

use crate::fragments::Fragments;
use crate::units::mebibytes;

/// The most arithmetic in one submission. Windows and amdgpu reset a GPU after 2 s, and macOS ends
/// work that keeps its display waiting. A phone does the first in under a second, and a small card
/// the second.
const SMALL_SUBMISSION_FLOPS: u64 = 250_000_000_000;
const LARGE_SUBMISSION_FLOPS: u64 = 1_000_000_000_000;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Traits {
    /// The largest buffer that a kernel can bind.
    pub binding_bytes: u64,
    /// The most threads in a workgroup.
    pub wide_threads: usize,
    /// Whether kernels may compute in f16.
    pub has_f16: bool,
    /// Whether four products of bytes take one instruction.
    pub has_byte_products: bool,
    pub fragments: Option<Fragments>,
    /// Whether its compiler is so slow that loops must stay rolled.
    pub is_software: bool,
    pub weights: WeightLayout,
    /// Whether wgpu takes a failed submission for a finished one, so that we have to count them.
    pub hides_lost_work: bool,
    pub submission_flops: u64,
}

/// Where kernels find the weights of a mapped file.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum WeightLayout {
    /// In a copy whose rows are rearranged for aligned loads.
    Aligned,
    /// In the file.
    InPlace,
    /// In a copy that is laid out as the file is, for timing Apple's kernels on a discrete GPU.
    AsInFile,
}

impl Traits {
    /// The least that Vulkan and Metal allow.
    pub const LEAST: Self = Self {
        binding_bytes: 128 << 20,
        wide_threads: 256,
        has_f16: false,
        has_byte_products: true,
        fragments: None,
        is_software: false,
        weights: WeightLayout::Aligned,
        hides_lost_work: false,
        submission_flops: SMALL_SUBMISSION_FLOPS,
    };

    /// Without cooperative matrices, which take an open device to find.
    pub fn of(adapter: &wgpu::Adapter, can_import: bool) -> Self {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let is_metal = info.backend == Backend::Metal;
        let is_discrete = info.device_type == DeviceType::DiscreteGpu;
        let is_software = info.device_type == DeviceType::Cpu && !is_metal;
        // Intel's Linux driver pins imported memory for writing, and loses the device over a file
        // that is read-only. Other Vulkan drivers for laptops are untried.
        let reads_files = can_import && !is_discrete && (is_metal || is_software);
        let most_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let most_threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let has_f16 = adapter.features().contains(Features::SHADER_F16);
        let own = Self {
            // Kernels hold byte addresses in 32 bits, and look a little past the one they want.
            binding_bytes: most_bytes.min(0xffff_0000) & !0xffff,
            wide_threads: most_threads as usize,
            has_f16,
            has_byte_products: !is_metal,
            fragments: None,
            is_software,
            weights: if reads_files { WeightLayout::InPlace } else { WeightLayout::Aligned },
            hides_lost_work: is_metal,
            submission_flops: match is_discrete {
                true => LARGE_SUBMISSION_FLOPS,
                false => SMALL_SUBMISSION_FLOPS,
            },
        };
        if !is_like_apple() {
            return own;
        }
        // Counting submissions shares memory with the host, which on a card means the bus.
        Self { hides_lost_work: is_metal || !is_discrete, ..own.like_apple() }
    }

    /// With the kernels, the layout and the submissions that Apple's GPUs get.
    pub fn like_apple(self) -> Self {
        Self {
            has_byte_products: false,
            weights: match self.weights {
                WeightLayout::InPlace => WeightLayout::InPlace,
                WeightLayout::Aligned | WeightLayout::AsInFile => WeightLayout::AsInFile,
            },
            hides_lost_work: true,
            submission_flops: SMALL_SUBMISSION_FLOPS,
            ..self
        }
    }

    /// With the kernels that ask least of a driver: no cooperative matrices, no f16, and small workgroups.
    pub fn plainest(self) -> Self {
        Self { wide_threads: Self::LEAST.wide_threads, has_f16: false, fragments: None, ..self }
    }

    pub fn has_half_matvec(&self) -> bool {
        self.has_f16 && !self.has_byte_products
    }

    /// Checks that a kernel can bind this much.
    pub fn check_binding(&self, what: impl Display, bytes: u64) -> Result<()> {
        if bytes > self.binding_bytes {
            return Err(Error::OutOfMemory(format!(
                "{what} would take {}, and this GPU binds at most {} at once",
                mebibytes(bytes),
                mebibytes(self.binding_bytes)
            )));
        }
        Ok(())
    }
}

/// Whether the user wants every adapter treated as one of Apple's.
pub(crate) fn is_like_apple() -> bool {
    kvern_ops::gpu::is_set("KVERN_GPU_LIKE_APPLE")
}
