//! What a device offers. Backends know ops and buffers, never a model.

use std::ops::Range;

use kvern_formats::{CacheLayout, Side};

use crate::error::require;
use crate::{Batch, BufferId, CacheId, Op, Program, Result};

/// What sort of device a backend runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// A GPU with its own memory.
    DiscreteGpu,
    /// A GPU that uses the host's memory.
    IntegratedGpu,
    /// A GPU API that the processor emulates, for testing.
    SoftwareGpu,
}

/// A device, as users see it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The short name that `--device` takes, such as `Vulkan0`.
    pub name: String,
    /// The maker's name for it.
    pub description: String,
    /// What sort it is.
    pub kind: DeviceKind,
    /// The memory that it can use, where that is known.
    pub memory_bytes: Option<u64>,
    /// Whether it can use a [`crate::HostCache`] in place.
    pub shares_host_memory: bool,
}

impl DeviceInfo {
    /// A device of unknown memory that shares none with the host.
    pub fn new(name: impl Into<String>, description: impl Into<String>, kind: DeviceKind) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            kind,
            memory_bytes: None,
            shares_host_memory: false,
        }
    }
}

/// How many pages and slots each cache of a program holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct Capacity {
    /// Pages, over all sequences.
    pub pages: usize,
    /// Sequences.
    pub slots: usize,
}

impl Capacity {
    /// This many pages and slots.
    pub const fn new(pages: usize, slots: usize) -> Self {
        Self { pages, slots }
    }

    /// The larger of each count.
    pub fn max(self, other: Self) -> Self {
        Self { pages: self.pages.max(other.pages), slots: self.slots.max(other.slots) }
    }
}

/// One of the three allocations of a cache, each an array of equal items.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Region {
    /// The pages of keys.
    Keys,
    /// The pages of values.
    Values,
    /// The slots.
    Slots,
}

impl Region {
    /// All three, in the order of their discriminants.
    pub const ALL: [Self; 3] = [Self::Keys, Self::Values, Self::Slots];

    /// The size of this region in a cache. It saturates, so an absurd size fails to allocate.
    pub fn bytes(self, layout: &CacheLayout, capacity: Capacity) -> usize {
        match self {
            Self::Keys => layout.page(Side::Key).page_bytes().saturating_mul(capacity.pages),
            Self::Values => layout.page(Side::Value).page_bytes().saturating_mul(capacity.pages),
            Self::Slots => layout.slot_bytes().saturating_mul(capacity.slots),
        }
    }

    /// Checks that `len` bytes from `offset` lie inside this region, on whole 32-bit words.
    pub fn check(
        self,
        layout: &CacheLayout,
        capacity: Capacity,
        offset: usize,
        len: usize,
    ) -> Result<Range<usize>> {
        let (size, end) = (self.bytes(layout, capacity), offset.saturating_add(len));
        require!(
            end <= size,
            "bytes {offset} to {end} lie outside the cache's {size} bytes of {self:?}"
        );
        require!(
            (offset | len).is_multiple_of(4),
            "a cache transfer must cover whole 32-bit words"
        );
        Ok(offset..end)
    }
}

/// The bytes that an executor holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Weight matrices, mapped or uploaded.
    pub weights: u64,
    /// Pages and slots.
    pub cache: u64,
    /// Everything else: buffers, and the kernels' working memory.
    pub scratch: u64,
}

impl MemoryUse {
    /// The three sizes, in bytes.
    pub fn new(weights: u64, cache: u64, scratch: u64) -> Self {
        Self { weights, cache, scratch }
    }
}

/// An opened device.
pub trait Backend: Send + Sync {
    /// Which device it is.
    fn info(&self) -> &DeviceInfo;

    /// Whether it can run one of a program's ops. The error says why not.
    fn supports(&self, program: &Program, op: &Op) -> Result<()>;

    /// What [`MemoryUse::scratch`] would be, without loading anything.
    fn scratch_bytes(&self, program: &Program) -> u64;

    /// Makes a program ready to run. Executors of one backend share any matrix that they have in
    /// common, so a second program over the same model costs no second copy of it.
    fn load(&self, program: &Program) -> Result<Box<dyn Executor>>;
}

/// A loaded program, with its buffers and caches. Calls take effect in the order they are made.
pub trait Executor: Send {
    /// Grows every cache that the program uses to at least `capacity`. Contents are kept and new
    /// bytes are zero. One region moves at a time, so the cache is never in memory twice.
    /// After a failure, the earlier capacity still works.
    fn reserve(&mut self, capacity: Capacity) -> Result<()>;

    /// Runs a range of the program's ops. It may return before the device has finished, unless
    /// the ops touch a [`crate::HostCache`].
    fn run(&mut self, batch: &Batch, ops: Range<usize>) -> Result<()>;

    /// Waits until the device has finished, and reports any failure.
    fn finish(&mut self) -> Result<()>;

    /// Replaces the start of a buffer.
    fn write(&mut self, buffer: BufferId, bytes: &[u8]) -> Result<()>;

    /// Fetches the start of a buffer.
    fn read(&mut self, buffer: BufferId, bytes: &mut [u8]) -> Result<()>;

    /// Replaces whole words of a cache, given in the layout of [`CacheLayout`]. Its floating-point
    /// numbers must be finite, also in rows that are not in use.
    fn write_cache(
        &mut self,
        cache: CacheId,
        region: Region,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()>;

    /// Fetches whole words of a cache, in the layout of [`CacheLayout`].
    fn read_cache(
        &mut self,
        cache: CacheId,
        region: Region,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<()>;

    /// What is allocated now.
    fn memory(&self) -> MemoryUse;
}
