//! The flags that say which devices run what.

use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use kvern::{CachePlacement, Device, DeviceChoice, DeviceKind, Model, OpKind, SessionOptions};

use super::overrides::{self, Overrides};
use super::{Count, Switch};
use crate::output::note;

#[derive(Clone, Copy, ValueEnum)]
enum KvBuffer {
    Auto,
    Device,
    Host,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum SplitMode {
    None,
    Layer,
    Row,
    Tensor,
}

/// `None` leaves the number to the fit.
#[derive(Clone, Copy)]
struct GpuLayers(Option<usize>);

impl std::str::FromStr for GpuLayers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(if text == "all" { Some(usize::MAX) } else { text.parse::<Count>()?.0 }))
    }
}

/// Proportions, in thousandths.
#[derive(Clone)]
struct Shares(Vec<u32>);

impl std::str::FromStr for Shares {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let share = |text: &str| {
            let number = text.trim().parse().ok().filter(|number| (0.0..=1e6).contains(number));
            number.map(|number: f64| (1e3 * number).ceil() as u32)
        };
        let shares = text.split([',', '/']).map(share).collect::<Option<_>>();
        shares.map(Self).ok_or("expected proportions such as 3,1")
    }
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct PlacementFlags {
    /// auto, cpu, gpu (which accepts a software adapter), or names from `kvern devices`
    #[arg(long, value_name = "DEVICE", default_value = "auto")]
    device: DeviceChoice,
    /// How many of the last layers run on the GPU; the output counts as one
    #[arg(long, alias = "gpu-layers", value_name = "N", default_value = "auto")]
    n_gpu_layers: GpuLayers,
    /// Keep all routed experts in RAM, for the CPU
    #[arg(long)]
    cpu_moe: bool,
    /// The same for the first N layers
    #[arg(long, value_name = "N", default_value_t = 0)]
    n_cpu_moe: usize,
    /// The same for the layers whose experts' tensors match, as in "exps=CPU"
    #[arg(long, value_name = "PATTERN=DEVICE,...")]
    override_tensor: Vec<Overrides>,
    /// The proportions in which several GPUs take the layers [default: by their free memory]
    #[arg(long, value_name = "N,N,...")]
    tensor_split: Option<Shares>,
    /// none uses one GPU; the others split by layers
    #[arg(long, value_name = "MODE", default_value = "layer")]
    split_mode: SplitMode,
    /// Which GPU -sm none uses, counted from 0
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    main_gpu: usize,
    /// Place a model that is too large for the GPU as well as can be; off refuses it
    #[arg(long, value_name = "MODE", num_args = 0..=1, default_value = "on", default_missing_value = "on")]
    fit: Switch,
    /// The memory to leave free on each GPU [default: 512 if the model does not fit whole]
    #[arg(long, value_name = "MIB", value_delimiter = ',')]
    fit_target: Vec<u32>,
    /// The tokens to leave room for, without -c [default: at least 8192 if the model does not fit whole]
    #[arg(long, value_name = "N")]
    fit_ctx: Option<NonZeroUsize>,
    /// Which memory holds the cache of the GPU's layers
    #[arg(long, value_name = "WHERE", default_value = "auto")]
    kv_buffer: KvBuffer,
    /// Ops to run on the CPU whatever the GPU supports, such as set_rows
    #[arg(long, value_name = "OP,...", value_delimiter = ',')]
    cpu_ops: Vec<OpKind>,
    /// Accepted for llama.cpp's sake: attention is always fused
    #[arg(long, value_name = "MODE", num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_delimiter = ',')]
    flash_attn: Vec<Switch>,
}

impl PlacementFlags {
    pub fn open(&self, threads: Count) -> Result<Device> {
        if self.flash_attn.contains(&Switch::Off) {
            note!("note: -fa off changes nothing, since attention is always fused");
        }
        if matches!(self.split_mode, SplitMode::Row | SplitMode::Tensor) {
            note!("note: several GPUs share a model by layers, whatever -sm says");
        }
        if self.main_gpu > 0 && self.split_mode != SplitMode::None {
            note!("note: -mg changes nothing without -sm none");
        }
        if self.fit_target.len() > 1 {
            note!("note: every GPU gets the largest margin of --fit-target");
        }
        self.override_tensor.iter().for_each(Overrides::note_what_stays);
        let choice = match &self.device {
            DeviceChoice::Auto if self.n_gpu_layers.0 == Some(0) => DeviceChoice::Cpu,
            _ if self.split_mode == SplitMode::None => self.main_gpu()?,
            choice => choice.clone(),
        };
        Ok(Device::open(&choice, threads.positive())?)
    }

    /// The one of the chosen GPUs that `-mg` counts to.
    fn main_gpu(&self) -> Result<DeviceChoice> {
        let names = match &self.device {
            DeviceChoice::Several(names) => names.clone(),
            DeviceChoice::Auto => {
                let is_real =
                    |kind| matches!(kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu);
                Device::list()?
                    .into_iter()
                    .filter(|it| is_real(it.kind))
                    .map(|it| it.name)
                    .collect()
            }
            _ => Vec::new(),
        };
        if names.is_empty() {
            return Ok(self.device.clone());
        }
        let name = names.get(self.main_gpu).with_context(|| {
            format!(
                "-mg {} names no GPU: it counts from 0 through {}",
                self.main_gpu,
                names.join(", ")
            )
        })?;
        Ok(DeviceChoice::Named(name.clone()))
    }

    /// Options with this placement, and steps as large as `-b` and `-ub` allow and `context` needs. They
    /// have no drafts.
    pub fn options(
        &self,
        model: &Model,
        context: usize,
        batch_size: Option<NonZeroUsize>,
        ubatch_size: Option<NonZeroUsize>,
    ) -> SessionOptions {
        let mut options = SessionOptions::default();
        options.context = Some(context);
        if let Some(tokens) = ubatch_size {
            options.step_tokens = tokens.get();
            options.mixture_step_tokens = 0;
        }
        let limit = batch_size.map_or(context, |tokens| tokens.get().min(context));
        options.step_tokens = options.step_tokens.min(limit);
        options.mixture_step_tokens = options.mixture_step_tokens.min(limit);
        options.drafts.max_tokens = Some(0);
        options.gpu_layers = self.n_gpu_layers.0;
        if let Some(Shares(shares)) =
            self.tensor_split.as_ref().filter(|_| self.split_mode != SplitMode::None)
        {
            options.gpu_shares.clone_from(shares);
        }
        // One more layer is that of any MTP block.
        options.experts_in_ram = Vec::from_iter((0..=model.layers.len()).filter(|&layer| {
            let usual = self.cpu_moe || layer < self.n_cpu_moe;
            overrides::has_experts_in_ram(&self.override_tensor, layer).unwrap_or(usual)
        }));
        options.fit.is_on = self.fit != Switch::Off;
        options.fit.margin =
            self.fit_target.iter().max().map(|&mebibytes| u64::from(mebibytes) << 20);
        options.fit.context = self.fit_ctx.map(NonZeroUsize::get);
        options.cpu_ops.clone_from(&self.cpu_ops);
        options.cache_placement = match self.kv_buffer {
            KvBuffer::Auto => CachePlacement::Auto,
            KvBuffer::Device => CachePlacement::Device,
            KvBuffer::Host => CachePlacement::Host,
        };
        options
    }
}
