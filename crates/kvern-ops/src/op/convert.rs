//! The ops that move rows between types, in the published layouts.

use kvern_formats::{CacheType, Matrix};

use super::definition::{Definition, check_distinct};
use crate::error::require;
use crate::{BufferId, BufferSpec, CacheId, Feature, OpKind, Program, Result, Rows};

/// The fields of [`crate::Op::SetRows`].
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the variant documents them")]
pub struct SetRows {
    pub source: BufferId,
    pub target: BufferId,
}

impl<'a> Definition<'a> for SetRows {
    fn kind(self) -> OpKind {
        OpKind::SetRows
    }

    fn reads(self) -> Vec<BufferId> {
        // The rows of the target that no index names are kept.
        vec![self.source, self.target]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.target]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.source, self.target])?;
        let source = program.buffer(self.source)?;
        let target = program.buffer(self.target)?;
        require!(is_float(source), "the source must be f32 or f16, not {}", source.ty);
        require!(!target.ty.is_sealed(), "{} codes whole pages: use cpy, or a cache", target.ty);
        require!(
            source.width == target.width,
            "rows of {} values do not fit rows of {}",
            source.width,
            target.width
        );
        require!(
            matches!((source.rows, target.rows), (Rows::Fixed(_), Rows::Fixed(_))),
            "both buffers need a fixed number of rows"
        );
        Ok(())
    }
}

/// The fields of [`crate::Op::Cpy`].
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the variant documents them")]
pub struct Cpy {
    pub source: BufferId,
    pub target: BufferId,
    pub qjl: bool,
}

impl<'a> Definition<'a> for Cpy {
    fn kind(self) -> OpKind {
        OpKind::Cpy
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.source]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.target]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.source, self.target])?;
        let source = program.buffer(self.source)?;
        let target = program.buffer(self.target)?;
        require!(
            is_float(source) || is_float(target),
            "{} to {} must go through f32 or f16",
            source.ty,
            target.ty
        );
        require!(
            (source.rows, source.width) == (target.rows, target.width),
            "{} x {} values do not fit {} x {}",
            source.max_rows,
            source.width,
            target.max_rows,
            target.width
        );
        Ok(())
    }
}

fn is_float(buffer: &BufferSpec) -> bool {
    matches!(buffer.ty, CacheType::F32 | CacheType::F16)
}
