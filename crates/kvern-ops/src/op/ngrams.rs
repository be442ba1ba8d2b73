//! The op that looks n-grams up.

use std::sync::Arc;

use kvern_formats::{Matrix, NgramTable};

use super::definition::Definition;
use super::recurrent::check_state;
use crate::{BufferId, CacheId, Error, Feature, OpKind, Program, Result, Rows};

/// [`NgramTable::look_up`] for each of the batch's tokens. Only the CPU runs it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct EmbedNgrams {
    /// It stays in its file.
    pub table: Arc<NgramTable>,
    /// The history that the table takes.
    pub state: CacheId,
    /// `[tokens, table.width()]`
    pub output: BufferId,
}

impl EmbedNgrams {
    /// Names the operands.
    pub fn new(table: Arc<NgramTable>, state: CacheId, output: BufferId) -> Self {
        Self { table, state, output }
    }

    /// What a GPU answers when it is asked to run one.
    pub fn stays_on_host() -> Error {
        Error::Unsupported("an n-gram table stays mapped on the host".into())
    }
}

impl<'a> Definition<'a> for &'a EmbedNgrams {
    fn kind(self) -> OpKind {
        OpKind::Embed
    }

    fn reads(self) -> Vec<BufferId> {
        Vec::new()
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    /// The table is never loaded, and so takes no part of any memory's budget.
    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        Some(self.state)
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        program.check_f32(self.output, Rows::Tokens, self.table.width())?;
        check_state(program, self.state, self.table.history_len())
    }
}
