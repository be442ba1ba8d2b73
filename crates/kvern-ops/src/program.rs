//! A list of ops with its buffers and caches. Shapes are checked as it is built, so kernels can
//! rely on them.

use std::collections::HashSet;

use kvern_formats::{CacheLayout, CacheType, PAGE_TOKENS, PageLayout, Side};

use crate::error::require;
use crate::{Attention, BufferId, CacheId, CacheShape, Error, HostCache, Op, Result};

/// The most that one batch may hold. Scratch is sized from this, once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Tokens, over all sequences.
    pub tokens: usize,
    /// Tokens whose outputs are wanted.
    pub outputs: usize,
}

impl Limits {
    /// Both are raised to at least 1.
    pub fn new(tokens: usize, outputs: usize) -> Self {
        Self { tokens: tokens.max(1), outputs: outputs.max(1) }
    }
}

/// How many rows of a buffer a batch uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rows {
    /// One for each token.
    Tokens,
    /// One for each wanted output.
    Outputs,
    /// Always this many.
    Fixed(usize),
}

/// A row-major buffer in the published layout of its type, which starts as zeros.
///
/// A buffer of a sealed type is a run of whole pages of values with one head, with no sinks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferSpec {
    /// How many rows a batch uses.
    pub rows: Rows,
    /// The most rows that any batch uses.
    pub max_rows: usize,
    /// The values in a row.
    pub width: usize,
    /// How they are stored.
    pub ty: CacheType,
    /// The size of all `max_rows` rows.
    pub bytes: usize,
}

impl BufferSpec {
    /// The layout of each page, for a buffer of a sealed type.
    pub fn sealed_page(&self) -> Option<PageLayout> {
        PageLayout::new(self.ty, Side::Value, 1, self.width).ok().filter(|_| self.ty.is_sealed())
    }

    /// The size of the first `rows` rows, which for a sealed type must be whole pages.
    pub fn bytes_of(&self, rows: usize) -> usize {
        match self.sealed_page() {
            Some(page) => rows / PAGE_TOKENS * page.page_bytes(),
            None => rows * (self.bytes / self.max_rows),
        }
    }
}

/// One layer's cache.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CacheSpec {
    /// What it holds.
    pub shape: CacheShape,
    /// The host memory that every executor of this program must use in place. Without it, each
    /// executor keeps the cache in its device's own memory.
    pub host: Option<HostCache>,
}

/// A checked list of ops.
#[derive(Debug, Clone)]
pub struct Program {
    limits: Limits,
    buffers: Vec<BufferSpec>,
    caches: Vec<CacheSpec>,
    ops: Vec<Op>,
}

impl Program {
    /// A program with nothing in it.
    pub fn new(limits: Limits) -> Self {
        Self { limits, buffers: Vec::new(), caches: Vec::new(), ops: Vec::new() }
    }

    /// The most that one batch may hold.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The buffers, by id.
    pub fn buffers(&self) -> &[BufferSpec] {
        &self.buffers
    }

    /// The caches, by id.
    pub fn caches(&self) -> &[CacheSpec] {
        &self.caches
    }

    /// The ops, in order.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Adds an f32 buffer.
    pub fn add_buffer(&mut self, rows: Rows, width: usize) -> Result<BufferId> {
        self.add_typed_buffer(rows, width, CacheType::F32)
    }

    /// Adds a buffer of any type.
    pub fn add_typed_buffer(
        &mut self,
        rows: Rows,
        width: usize,
        ty: CacheType,
    ) -> Result<BufferId> {
        let max_rows = match rows {
            Rows::Tokens => self.limits.tokens,
            Rows::Outputs => self.limits.outputs,
            Rows::Fixed(count) => count,
        };
        require!(max_rows > 0 && width > 0, "a buffer of {max_rows} x {width} values is empty");
        let bytes = if ty.is_sealed() {
            require!(
                rows == Rows::Fixed(max_rows) && max_rows.is_multiple_of(PAGE_TOKENS),
                "a {ty} buffer holds a fixed number of whole pages of {PAGE_TOKENS} rows, not {rows:?}"
            );
            PageLayout::new(ty, Side::Value, 1, width)?
                .page_bytes()
                .checked_mul(max_rows / PAGE_TOKENS)
        } else {
            ty.row_bytes(width).and_then(|row| row.checked_mul(max_rows))
        };
        let bytes = bytes.ok_or_else(|| {
            Error::OutOfMemory(format!("a buffer of {max_rows} x {width} values is too large"))
        })?;
        self.buffers.push(BufferSpec { rows, max_rows, width, ty, bytes });
        Ok(BufferId(self.buffers.len() - 1))
    }

    /// Adds a cache, with no pages until [`crate::Executor::reserve`].
    pub fn add_cache(&mut self, layout: CacheLayout) -> CacheId {
        self.add_shape(CacheShape::Full(layout))
    }

    /// Adds a cache in which a token sees only the last `window` positions, its own included.
    pub fn add_window_cache(&mut self, layout: CacheLayout, window: usize) -> CacheId {
        self.add_shape(CacheShape::Window(layout, window))
    }

    /// Adds a cache of recurrent states, each of `values` f32 numbers, for one op.
    pub fn add_state(&mut self, values: usize) -> CacheId {
        self.add_shape(CacheShape::State(values))
    }

    /// Adds a cache for an indexer's keys of `size` values.
    #[doc(hidden)]
    pub fn add_index(&mut self, size: usize) -> CacheId {
        self.add_shape(CacheShape::Index(size))
    }

    fn add_shape(&mut self, shape: CacheShape) -> CacheId {
        self.caches.push(CacheSpec { shape, host: None });
        CacheId(self.caches.len() - 1)
    }

    /// Puts a cache in host memory, which all executors of this program and its clones share.
    pub fn place_on_host(&mut self, cache: CacheId) -> Result<()> {
        let shape = self.cache(cache)?.shape;
        self.caches[cache.0].host.get_or_insert_with(|| HostCache::new(shape));
        Ok(())
    }

    /// Appends an op, once its operands are known to fit.
    pub fn push(&mut self, op: impl Into<Op>) -> Result<()> {
        let op = op.into();
        op.check(self).map_err(|error| Error::Invalid(format!("{}: {error}", op.kind())))?;
        self.ops.push(op);
        Ok(())
    }

    /// Puts an op in the place of another.
    pub(crate) fn replace(&mut self, index: usize, op: Op) -> Result<()> {
        self.push(op)?;
        self.ops.swap_remove(index);
        Ok(())
    }

    /// The same buffers and caches, with only the ops whose index `keep` accepts.
    pub fn subset(&self, keep: impl Fn(usize) -> bool) -> Self {
        let ops = self.ops.iter().enumerate().filter(|(index, _)| keep(*index));
        Self { ops: ops.map(|(_, op)| op.clone()).collect(), ..self.clone() }
    }

    /// Whether any op touches a buffer. An executor need not allocate the others.
    pub fn uses_buffer(&self, id: BufferId) -> bool {
        self.ops.iter().any(|op| op.reads().contains(&id) || op.writes().contains(&id))
    }

    /// Whether any op touches a cache. An executor must not allocate the others.
    pub fn uses_cache(&self, id: CacheId) -> bool {
        self.ops.iter().any(|op| op.cache() == Some(id))
    }

    /// The buffers that some op touches.
    pub fn used_buffers(&self) -> impl Iterator<Item = BufferId> {
        (0..self.buffers.len()).map(BufferId).filter(|&id| self.uses_buffer(id))
    }

    /// The caches that some op touches.
    pub fn used_caches(&self) -> impl Iterator<Item = CacheId> {
        (0..self.caches.len()).map(CacheId).filter(|&id| self.uses_cache(id))
    }

    /// The caches in host memory that these ops touch, in the order in which to lock them.
    pub fn host_caches(&self, ops: &[Op]) -> Vec<(CacheId, HostCache)> {
        let hosts = self.caches.iter().enumerate().filter_map(|(index, spec)| {
            let (id, host) = (CacheId(index), spec.host.as_ref()?);
            ops.iter().any(|op| op.cache() == Some(id)).then(|| (id, host.clone()))
        });
        hosts.collect()
    }

    /// The size of the buffers that some op touches.
    pub fn buffer_bytes(&self) -> u64 {
        self.used_buffers().map(|id| self.buffers[id.0].bytes as u64).sum()
    }

    /// The size of the weight matrices, counting a shared one once.
    pub fn weight_bytes(&self) -> u64 {
        let matrices = self.ops.iter().flat_map(Op::matrices);
        let distinct: HashSet<_> = matrices.map(|m| (m.data().as_ptr(), m.data().len())).collect();
        distinct.iter().map(|&(_, bytes)| bytes as u64).sum()
    }

    /// Checks that a buffer exists and holds at least `bytes`.
    pub fn check_transfer(&self, id: BufferId, bytes: usize) -> Result<()> {
        let size = self.buffer(id)?.bytes;
        require!(bytes <= size, "buffer {} holds {size} bytes, not {bytes}", id.0);
        Ok(())
    }

    /// Checks that a buffer exists, and holds f32 rows of this shape.
    pub(crate) fn check_f32(&self, id: BufferId, rows: Rows, width: usize) -> Result<()> {
        let found = self.buffer(id)?;
        require!(
            (found.ty, found.rows, found.width) == (CacheType::F32, rows, width),
            "buffer {} must be f32 [{rows:?}, {width}], but is {} [{:?}, {}]",
            id.0,
            found.ty,
            found.rows,
            found.width
        );
        Ok(())
    }

    /// A buffer, or an error for an id of another program.
    pub fn buffer(&self, id: BufferId) -> Result<&BufferSpec> {
        self.buffers.get(id.0).ok_or_else(|| Error::Invalid(format!("there is no buffer {}", id.0)))
    }

    /// A cache, or an error for an id of another program.
    pub fn cache(&self, id: CacheId) -> Result<&CacheSpec> {
        self.caches.get(id.0).ok_or_else(|| Error::Invalid(format!("there is no cache {}", id.0)))
    }

    /// The layout of the cache of an op. Panics unless the program has accepted that op.
    pub fn layout(&self, attention: &Attention) -> &CacheLayout {
        self.caches[attention.cache.0].shape.layout().expect("attention has a paged cache")
    }

    /// The window of the cache of an op, which the program must have accepted.
    pub fn window(&self, attention: &Attention) -> Option<usize> {
        self.caches[attention.cache.0].shape.window()
    }

    /// The values in one recurrent state of a cache, which must be the program's; 0 for pages.
    pub fn state_len(&self, cache: CacheId) -> usize {
        match self.caches[cache.0].shape {
            CacheShape::State(values) => values,
            CacheShape::Full(_) | CacheShape::Window(..) | CacheShape::Index(_) => 0,
        }
    }
}
