//! What every op must say of itself, and the checks that ops have in common.

use std::collections::HashSet;

use kvern_formats::{Activation, Matrix};

use crate::error::require;
use crate::{BufferId, CacheId, Feature, OpKind, Program, Result};

/// All that programs, routing and memory plans know of an op. No method has a default, so a new op
/// cannot leave its weights or its cache uncounted. `'a` is how long the op is borrowed.
pub(crate) trait Definition<'a>: Copy {
    /// The name under which users select, route and test it.
    fn kind(self) -> OpKind;

    /// The buffers whose contents it depends on.
    fn reads(self) -> Vec<BufferId>;

    /// The buffers that it changes.
    fn writes(self) -> Vec<BufferId>;

    /// The weight matrices that it reads.
    fn matrices(self) -> Vec<&'a Matrix>;

    /// The cache that it reads or writes.
    fn cache(self) -> Option<CacheId>;

    /// The optional parts that it uses.
    fn features(self, program: &Program) -> Vec<Feature>;

    /// Checks that its operands fit each other and the program, which kernels then rely on.
    fn check(self, program: &Program) -> Result<()>;
}

/// Those of the features that stand beside `true`.
pub(super) fn used_features<const N: usize>(features: [(Feature, bool); N]) -> Vec<Feature> {
    features.into_iter().filter_map(|(feature, is_used)| is_used.then_some(feature)).collect()
}

/// Kernels write their outputs while they read their inputs, so no buffer may be both.
pub(super) fn check_distinct(operands: impl IntoIterator<Item = BufferId>) -> Result<()> {
    let mut seen = HashSet::new();
    let are_distinct = operands.into_iter().all(|id| seen.insert(id));
    require!(are_distinct, "one buffer is used for two operands");
    Ok(())
}

pub(super) fn check_activation(found: Activation, [first, second]: [Activation; 2]) -> Result<()> {
    require!(
        found == first || found == second,
        "the activation must be {first:?} or {second:?}, not {found:?}"
    );
    Ok(())
}
