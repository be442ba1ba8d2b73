//! The shipped PTX, and the kernels that are made from it.

use std::collections::HashMap;
use std::fmt::Write;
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
    "repack", "embed", "matvec", "panels", "matmul_16", "matmul_64", "matmul_128",
    "logits", "experts_up", "experts_down", "sort", "gather", "grouped_16", "grouped_64", "grouped_128", "combine",
    "append", "moments", "factor", "seal", "convert",
    "decode", "align", "prefill_64", "prefill_128", "merge",
    "select_rows", "normalize", "elementwise",
    "convolve", "gla_64", "gla_128", "delta_64", "delta_128", "delta_step",
}

/// A module, with everything that is fixed when the driver compiles it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub module: &'static str,
    pub threads: usize,
    /// The blocks that must fit a multiprocessor together, which bounds a thread's registers.
    blocks: usize,
    /// What each `CONSTANT` of the source stands for.
    constants: Vec<(String, usize)>,
}

impl Kernel {
    pub fn new(module: &'static str, warps: usize) -> Self {
        Self { module, threads: WARP * warps, blocks: 1, constants: Vec::new() }
    }

    pub fn with_blocks(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    /// A later value replaces an earlier one.
    pub fn with(mut self, name: impl Into<String>, value: impl Into<usize>) -> Self {
        self.constants.push((name.into(), value.into()));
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
                let found = self.constants.iter().rfind(|(known, _)| known == name);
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
                writeln!(ptx, ".maxntid {}, 1, 1\n.minnctapersm {}\n{{", self.threads, self.blocks)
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

/// The kernels that a card has compiled.
#[derive(Debug, Default)]
pub(crate) struct Kernels(Mutex<HashMap<Kernel, Arc<Module>>>);

impl Kernels {
    /// The module of each launch. Those that are new compile side by side.
    pub fn for_launches(
        &self,
        context: &Arc<Context>,
        launches: &[Launch],
    ) -> Result<Vec<Arc<Module>>> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut missing = Vec::new();
        for Launch { kernel, .. } in launches {
            if !known.contains_key(kernel) && !missing.contains(&kernel) {
                missing.push(kernel);
            }
        }
        let compile = |kernel: &Kernel| {
            Module::load(context, kernel.ptx(context.card.traits.is_hopper)?, kernel.entry())
        };
        std::thread::scope(|scope| {
            let spawn =
                |&kernel| std::thread::Builder::new().spawn_scoped(scope, move || compile(kernel));
            let threads: Vec<_> = missing.iter().map(spawn).collect();
            missing.iter().zip(threads).try_for_each(|(&kernel, thread)| {
                let module = match thread {
                    Ok(thread) => {
                        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    }
                    Err(_) => compile(kernel),
                };
                known.insert(kernel.clone(), Arc::new(module?));
                Ok::<_, Error>(())
            })
        })?;
        Ok(launches.iter().map(|launch| Arc::clone(&known[&launch.kernel])).collect())
    }
}
