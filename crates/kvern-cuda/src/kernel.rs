//! The shipped PTX, and the kernels that are made from it.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::hash::{Hash, Hasher};
use std::io::Read;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use kvern_ops::{Error, Result};

use crate::divide;
use crate::driver::{Context, Module};

pub(crate) const WARP: usize = 32;

macro_rules! modules {
    ($($name:literal),+ $(,)?) => {
        /// Each module's name, and its compressed PTX for compute capability 8.0 and for 9.0.
        const MODULES: &[(&str, [&[u8]; 2])] = &[$((
            $name,
            [
                include_bytes!(concat!("../ptx/80/", $name, ".ptx.gz")),
                include_bytes!(concat!("../ptx/90a/", $name, ".ptx.gz")),
            ],
        )),+];
    };
}
modules! {
    "repack", "embed", "matvec", "round_tiles", "matvec_few_1", "matvec_few_2",
    "longest_rows", "panels", "matmul_16", "matmul_64", "matmul_128",
    "logits", "hand_over", "experts_up", "experts_down", "experts_up_few", "round_hidden", "experts_down_few",
    "sort", "gather", "grouped_16", "grouped_64", "grouped_128", "combine",
    "append", "moments_32", "moments_128", "factor", "seal_0", "seal_1", "convert",
    "decode_1", "decode_2", "decode_3", "align", "prefill_64", "prefill_128", "wide", "sparse", "merge",
    "expand_128", "expand_256", "expand_512", "expanded_128", "expanded_256", "expanded_512",
    "store_keys", "score_blocks", "list_blocks",
    "select_rows", "normalize", "elementwise", "rotate", "streams", "top_k",
    "convolve", "gla_64", "gla_128", "delta_64", "delta_128", "delta_step",
    "gla_chunks_64", "gla_chunks_128", "delta_chunks_64", "delta_chunks_128",
}

/// A module, with everything that is fixed when the driver compiles it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Kernel {
    pub module: &'static str,
    pub threads: usize,
    /// The blocks that must fit a multiprocessor together, which bounds a thread's registers.
    blocks: usize,
    /// What each `CONSTANT` of the source stands for. Its name is in two parts.
    constants: Vec<([&'static str; 2], usize)>,
}

/// Each launch of each new shape of step is looked up, so this leaves the constants' names out.
impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let values = self.constants.iter().map(|(_, value)| *value);
        let mixed = values.fold(self.threads, |mixed, value| mixed.wrapping_mul(31) ^ value);
        (self.module, mixed).hash(state);
    }
}

impl Kernel {
    pub fn new(module: &'static str, warps: usize) -> Self {
        Self { module, threads: WARP * warps, blocks: 1, constants: Vec::new() }
    }

    pub fn with_blocks(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    /// A later value replaces an earlier one.
    pub fn with(self, name: &'static str, value: impl Into<usize>) -> Self {
        self.with_prefixed("", name, value.into())
    }

    pub fn with_prefixed(mut self, prefix: &'static str, name: &'static str, value: usize) -> Self {
        self.constants.push(([prefix, name], value));
        self
    }

    pub fn launch(self, grid: [usize; 3], shared_bytes: usize, parameters: impl Pod) -> Launch {
        Launch {
            kernel: self,
            grid,
            shared_bytes,
            parameters: bytemuck::bytes_of(&parameters).to_vec(),
        }
    }

    /// The name of the module's function: its own, less any size.
    fn entry(&self) -> &'static str {
        self.module.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_')
    }

    /// The module's PTX, with the constants and the block size written in.
    fn ptx(&self, is_hopper: bool) -> Result<String> {
        let broken = |what: &str| Error::Device(format!("the kernel {} lacks {what}", self.module));
        let (_, packed) = MODULES
            .iter()
            .find(|(name, _)| *name == self.module)
            .ok_or_else(|| broken("its PTX"))?;
        let mut shipped = String::new();
        let mut unpacker = flate2::read::GzDecoder::new(packed[usize::from(is_hopper)]);
        unpacker.read_to_string(&mut shipped).map_err(|_| broken("its PTX"))?;

        let (mut ptx, mut is_in_entry) = (String::with_capacity(shipped.len() + 4096), false);
        for line in shipped.lines() {
            let _ = if let Some((start, name)) = line.split_once(" 1; // constant ") {
                let found = self
                    .constants
                    .iter()
                    .rfind(|([prefix, rest], _)| name.strip_prefix(prefix) == Some(rest));
                let value = found.ok_or_else(|| broken(name))?.1;
                let operands =
                    start.trim().strip_prefix("div.u32 ").and_then(|rest| rest.split_once(", "));
                match operands {
                    Some((quotient, dividend)) => {
                        let dividend = dividend.trim_end_matches(',');
                        let division =
                            divide::instructions(quotient, dividend, value.max(1) as u32);
                        // The emulator reads the constants' values from such comments.
                        writeln!(ptx, "{division} // divided, {value}; // constant {name}")
                    }
                    None => writeln!(ptx, "{start} {value}; // constant {name}"),
                }
            } else if is_in_entry && line == "{" {
                is_in_entry = false;
                // A multiprocessor of a consumer card holds fewer threads than one of Hopper's.
                let blocks = self.blocks.min(if is_hopper { 2048 } else { 1536 } / self.threads);
                writeln!(ptx, ".maxntid {}, 1, 1\n.minnctapersm {blocks}\n{{", self.threads)
            } else {
                is_in_entry |= line.contains(".entry ");
                writeln!(ptx, "{line}")
            };
        }
        Ok(ptx)
    }
}

/// One run of a kernel.
#[derive(Debug, Clone)]
pub(crate) struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub shared_bytes: usize,
    pub parameters: Vec<u8>,
}

/// A launch whose kernel has been compiled.
#[derive(Debug)]
pub(crate) struct ReadyLaunch {
    pub name: &'static str,
    pub module: Arc<Module>,
    pub threads: usize,
    pub grid: [usize; 3],
    pub shared_bytes: usize,
    pub parameters: Vec<u8>,
}

/// The kernels that a card has compiled.
#[derive(Debug, Default)]
pub(crate) struct Kernels(Mutex<HashMap<Kernel, Arc<Module>>>);

impl Kernels {
    pub fn count(&self) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).len()
    }

    /// Compiles any kernels of the launches that are new.
    pub fn ready(&self, context: &Arc<Context>, launches: Vec<Launch>) -> Result<Vec<ReadyLaunch>> {
        self.compile(context, launches.iter().map(|launch| &launch.kernel))?;
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let ready = |Launch { kernel, grid, shared_bytes, parameters }| ReadyLaunch {
            name: kernel.module,
            module: Arc::clone(&known[&kernel]),
            threads: kernel.threads,
            grid,
            shared_bytes,
            parameters,
        };
        Ok(launches.into_iter().map(ready).collect())
    }

    /// Compiles those that are new, on a thread for each core.
    pub fn compile<'a>(
        &self,
        context: &Arc<Context>,
        kernels: impl IntoIterator<Item = &'a Kernel>,
    ) -> Result<()> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let missing: HashSet<_> =
            kernels.into_iter().filter(|&kernel| !known.contains_key(kernel)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let threads =
            std::thread::available_parallelism().map_or(1, usize::from).min(missing.len());
        let missing = Mutex::new(missing.into_iter());
        let next = || missing.lock().unwrap_or_else(PoisonError::into_inner).next();
        let compile = |kernel: &Kernel| {
            let ptx = kernel.ptx(context.card.traits.is_hopper)?;
            Ok((kernel.clone(), Arc::new(Module::load(context, ptx, kernel.entry())?)))
        };
        let compile_some = || std::iter::from_fn(next).map(compile).collect::<Result<Vec<_>>>();
        std::thread::scope(|scope| {
            // This thread takes part, so it is no failure if another cannot start.
            let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, compile_some).ok();
            let helpers = Vec::from_iter((1..threads).filter_map(spawn));
            known.extend(compile_some()?);
            for helper in helpers {
                known.extend(
                    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
                );
            }
            Ok(())
        })
    }
}
