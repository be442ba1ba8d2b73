//! What the GPU backends share. It changes with them, and is not for other crates.

mod times;

pub use times::KernelTimes;

use crate::{
    Attend, Batch, CacheId, CacheSpec, DeviceInfo, Error, Op, Program, Recurrence, Result, Rows,
};

/// The spans that recurrent kernels take. A prefix repeats the start of its span beside it, and so
/// writes the same outputs.
pub fn recurrences(batch: &Batch) -> impl Iterator<Item = &Recurrence> {
    batch.recurrences().iter().chain(batch.prefixes())
}

/// The size of [`recurrence_record`].
pub const RECURRENCE_WORDS: usize = 4;

/// A span as recurrent kernels read it. One that starts from zeros has `u32::MAX` for that state.
pub fn recurrence_record(span: &Recurrence) -> [u32; RECURRENCE_WORDS] {
    let from = span.from.map_or(u32::MAX, |state| state as u32);
    [span.first_token as u32, span.len as u32, from, span.to as u32]
}

/// How many rows of a buffer a step of so many tokens and outputs uses.
pub fn used_rows(rows: Rows, tokens: usize, outputs: usize) -> usize {
    match rows {
        Rows::Tokens => tokens,
        Rows::Outputs => outputs,
        Rows::Fixed(count) => count,
    }
}

/// Whether the op before an attention is its own append, whose scratch it can then use.
pub fn follows_its_append(op: &Attend, previous: Option<&Op>) -> bool {
    matches!(previous, Some(Op::Append(append)) if append.attention == op.attention)
}

/// Checks that a cache lies where a device can reach it.
pub fn check_placement(device: &DeviceInfo, cache: &CacheSpec) -> Result<()> {
    if cache.host.is_some() && !device.shares_host_memory {
        return Err(Error::Unsupported(format!("{} cannot use host memory in place", device.name)));
    }
    Ok(())
}

/// By id, a backend's own form of each cache that an op uses.
pub fn used_caches<T>(program: &Program, new: impl Fn(&CacheSpec) -> T) -> Vec<Option<T>> {
    let caches = program.caches().iter().enumerate();
    caches.map(|(index, spec)| program.uses_cache(CacheId(index)).then(|| new(spec))).collect()
}

/// One of [`used_caches`].
pub fn used_cache<T>(caches: &[Option<T>], id: CacheId) -> Result<&T> {
    let cache = caches.get(id.0).and_then(Option::as_ref);
    cache.ok_or_else(|| Error::Invalid(format!("no op uses cache {}", id.0)))
}

/// Whether a switch in the environment is on.
pub fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value != "0")
}
