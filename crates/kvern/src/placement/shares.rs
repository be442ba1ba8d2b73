//! How many layers each of several GPUs takes.

use std::ops::Range;
use std::sync::Arc;

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{Backend, Experts, Op};

use crate::SessionOptions;
use crate::cache::Retention;
use crate::forward::Forward;

/// By [`SessionOptions::gpu_shares`], or else so that each GPU is about equally full.
pub(super) fn layer_counts(
    forward: &Forward,
    gpus: &[Arc<dyn Backend>],
    options: &SessionOptions,
    layers: Range<usize>,
) -> Vec<usize> {
    if gpus.len() == 1 {
        return vec![layers.len()];
    }
    if options.gpu_shares.iter().any(|&share| share > 0) {
        let shares = Vec::from_iter(options.gpu_shares.iter().map(|&share| u64::from(share)));
        return divide(&vec![1; layers.len()], &shares);
    }
    let no_ops = forward.program.subset(|_| false);
    let rooms = gpus.iter().map(|gpu| {
        let available = gpu.available_bytes(&no_ops).or(gpu.info().memory_bytes)?;
        let reserved = gpu.scratch_bytes(&forward.program) + options.fit.margin.unwrap_or(0);
        Some(available.saturating_sub(reserved).max(1))
    });
    let rooms = rooms.collect::<Option<Vec<_>>>().unwrap_or_else(|| vec![1; gpus.len()]);
    divide(&layer_bytes(forward, options)[layers], &rooms)
}

/// Cuts a row of sizes into runs whose sums are as the shares. An item goes where its middle lies.
fn divide(sizes: &[u64], shares: &[u64]) -> Vec<usize> {
    let total = |numbers: &[u64]| numbers.iter().map(|&number| number as f64).sum::<f64>();
    let mut counts = vec![0; shares.len()];
    for index in 0..sizes.len() {
        let middle = (total(&sizes[..index]) + sizes[index] as f64 / 2.0) / total(sizes);
        let is_past = |&run: &usize| total(&shares[..=run]) / total(shares) <= middle;
        counts[(0..shares.len() - 1).take_while(is_past).count()] += 1;
    }
    counts
}

/// What each layer takes of a GPU: its weights and its cache.
fn layer_bytes(forward: &Forward, options: &SessionOptions) -> Vec<u64> {
    let program = &forward.program;
    let capacity = Retention::of(program, options).capacity(options.context.unwrap_or(PAGE_TOKENS));
    let mut bytes = vec![0; forward.layer_starts.len()];
    for (index, op) in program.ops().iter().enumerate() {
        let layer = forward.layer_of(index);
        bytes[layer] += op.matrices().iter().map(|it| it.data().len() as u64).sum::<u64>();
        if let Op::Experts(op) = op
            && options.experts_in_ram.contains(&layer)
        {
            bytes[layer] -= absent_bytes(op, options.resident_experts);
        }
    }
    for (bytes, cache) in bytes.iter_mut().zip(&forward.layer_caches) {
        *bytes += program.caches()[cache.0].shape.bytes(capacity);
    }
    bytes
}

/// The size of the routed experts beyond so many.
pub(super) fn absent_bytes(op: &Experts, resident: usize) -> u64 {
    let stacks = [&op.mixture.gate, &op.mixture.up, &op.mixture.down];
    let absent = stacks.into_iter().flat_map(|stack| stack.matrices().iter().skip(resident));
    absent.map(|matrix| matrix.data().len() as u64).sum()
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn layers_are_divided_by_their_sizes() {
        assert_eq!(divide(&[1; 33], &[3, 1]), [25, 8]);
        assert_eq!(divide(&[1; 4], &[0, 1, 0]), [0, 4, 0]);
        assert_eq!(divide(&[1, 1, 1, 1, 4], &[1, 1]), [4, 1]);
    }
}
