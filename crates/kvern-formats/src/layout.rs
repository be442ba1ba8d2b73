//! Where everything lies in a layer's cache. All backends share this layout, so a page that one
//! wrote can be read by another, in place.

use std::ops::Range;

use crate::{CacheType, Encoding, Error, Rotation};

/// The number of consecutive positions in a page.
pub const PAGE_TOKENS: usize = 128;
/// The first positions of a sequence, which the sealed types keep in f16 for good.
pub const SINK_TOKENS: usize = 4;
/// The positions in a block of sparse attention: a quad of rows, of which the sinks are the first.
pub const BLOCK_TOKENS: usize = 4;
/// The blocks of sparse attention in a page.
pub const PAGE_BLOCKS: usize = PAGE_TOKENS / BLOCK_TOKENS;
/// The number of columns in a strip of codes.
pub const STRIP_COLUMNS: usize = 32;
/// The largest head that a cache takes.
pub const MAX_HEAD_SIZE: usize = 512;
const MAX_KV_HEADS: usize = 1024;

/// How many of a code's bits lie together in a strip. The rest lie in later words of its run.
#[inline(always)]
pub const fn low_bits(bits: usize) -> usize {
    match bits {
        3 => 2,
        6 => 4,
        _ => bits,
    }
}

/// Keys or values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    /// Attention sums over a key's columns.
    Key,
    /// Attention sums over the values' rows.
    Value,
}

/// One page of keys or of values: [`PAGE_TOKENS`] rows of all the KV heads of one layer.
///
/// | Family | Contents, in order |
/// |---|---|
/// | dense | values `[kv_heads][128][stride]` |
/// | blocks | strips; `d` as f16 `[blocks][128]`; for `q4_polar`, residual bytes `[blocks][128]` |
/// | sealed | strips; scales as u8 `[kv_heads][128]`; means as f16 `[kv_heads][stride]`; units as f32 `[kv_heads]` |
///
/// A *strip* holds the codes of 32 columns of all 128 rows, in `128 · bits` little-endian 32-bit
/// words. Each word runs along the axis that attention sums over, so that it feeds a four-way
/// dot product with no transposition. A *run* of 32 codes along that axis takes `bits` words:
///
/// - keys: `[bits][128 rows]`, and a run is one row's 32 columns;
/// - values: `[4 runs][bits][32 columns]`, and a run is 32 rows of one column.
///
/// Code `i` of a run lies in byte `i % 4` of its word. With `quad = i / 4`:
///
/// | Bits | Word | Bits of the byte |
/// |---|---|---|
/// | 8 | `quad` | all |
/// | 4 | `quad / 2` | from `4 · (quad % 2)` |
/// | 2 | `quad / 4` | from `2 · (quad % 4)` |
/// | 3 | the low two bits as for 2; the top bit in word 2 | bit `quad` |
/// | 6 | the low four bits as for 4; the top two in word `4 + quad / 4` | from `2 · (quad % 4)` |
///
/// A page of blocks takes exactly as many bytes as its rows do in the published layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PageLayout {
    ty: CacheType,
    side: Side,
    kv_heads: usize,
    head_size: usize,
}

impl PageLayout {
    /// Checks the shape: any head size up to [`MAX_HEAD_SIZE`] is padded to what the type needs.
    pub fn new(
        ty: CacheType,
        side: Side,
        kv_heads: usize,
        head_size: usize,
    ) -> Result<Self, Error> {
        if !(1..=MAX_HEAD_SIZE).contains(&head_size) || !(1..=MAX_KV_HEADS).contains(&kv_heads) {
            return Err(Error::Shape(format!(
                "a cache takes 1 to {MAX_KV_HEADS} KV heads of size 1 to {MAX_HEAD_SIZE}, \
                 not {kv_heads} of size {head_size}"
            )));
        }
        Ok(Self { ty, side, kv_heads, head_size })
    }

    /// The cache type.
    #[inline]
    pub fn ty(&self) -> CacheType {
        self.ty
    }

    /// Whether this page holds keys or values.
    #[inline]
    pub fn side(&self) -> Side {
        self.side
    }

    /// The number of KV heads.
    #[inline]
    pub fn kv_heads(&self) -> usize {
        self.kv_heads
    }

    /// The size of a head before padding.
    #[inline]
    pub fn head_size(&self) -> usize {
        self.head_size
    }

    /// The columns from one head to the next. What lies beyond the head size is zero.
    #[inline]
    pub fn stride(&self) -> usize {
        match self.ty.encoding() {
            Encoding::Dense(_) => self.head_size.next_multiple_of(16),
            Encoding::Blocks(_) => self.head_size,
            Encoding::Sealed(_) => self.head_size.next_multiple_of(STRIP_COLUMNS),
        }
    }

    /// The columns of a whole row, with all padding.
    #[inline]
    pub fn columns(&self) -> usize {
        let columns = self.kv_heads * self.stride();
        match self.ty.encoding() {
            Encoding::Blocks(format) => columns.next_multiple_of(format.values),
            Encoding::Dense(_) | Encoding::Sealed(_) => columns,
        }
    }

    /// The rotation that a row gets before it is coded.
    #[doc(hidden)]
    pub fn rotation(&self) -> Rotation {
        match self.ty.encoding() {
            Encoding::Dense(_) => Rotation::Identity,
            Encoding::Sealed(_) => Rotation::for_sealed_head(self.stride()),
            Encoding::Blocks(format) if format.rotation != Rotation::Identity => format.rotation,
            // llama.cpp rotates around its own blocks, where the head size allows.
            Encoding::Blocks(_) if !self.head_size.is_multiple_of(64) => Rotation::Identity,
            Encoding::Blocks(_) => match self.side {
                Side::Key => Rotation::hadamard(1 << self.head_size.trailing_zeros()),
                Side::Value => Rotation::hadamard(64),
            },
        }
    }

    /// The columns that a head's values are spread over: whole strips and whole rotation blocks.
    /// For the block types this can take in parts of its neighbours, and the head then starts
    /// `head * stride - window.start` columns in.
    #[doc(hidden)]
    pub fn window(&self, head: usize) -> Range<usize> {
        let (start, end) = (head * self.stride(), (head + 1) * self.stride());
        match self.ty.encoding() {
            Encoding::Blocks(_) => {
                let step = self.rotation().block().max(STRIP_COLUMNS);
                start / step * step..end.next_multiple_of(step)
            }
            Encoding::Dense(_) | Encoding::Sealed(_) => start..end,
        }
    }

    /// The columns of the widest head's [`Self::window`].
    #[doc(hidden)]
    pub fn widest_window(&self) -> usize {
        (0..self.kv_heads).map(|head| self.window(head).len()).max().unwrap_or(0)
    }

    /// The size of one strip of codes.
    #[inline]
    pub fn strip_bytes(&self) -> usize {
        STRIP_COLUMNS * PAGE_TOKENS * self.ty.bits() / 8
    }

    /// The byte offset of a dense row.
    #[inline]
    pub fn dense_offset(&self, head: usize, row: usize) -> usize {
        (head * PAGE_TOKENS + row) * self.stride() * self.ty.bits() / 8
    }

    /// The byte offset of the 128 row scales of a block, or of a sealed head.
    #[inline]
    pub fn scales_offset(&self, block_or_head: usize) -> usize {
        let scale_bytes = if self.ty.is_sealed() { 1 } else { 2 };
        self.columns() * PAGE_TOKENS * self.ty.bits() / 8
            + block_or_head * PAGE_TOKENS * scale_bytes
    }

    /// The byte offset of a `q4_polar` block's 128 residual bytes.
    pub fn residuals_offset(&self, block: usize) -> usize {
        let blocks = match self.ty.encoding() {
            Encoding::Blocks(format) => self.columns() / format.values,
            Encoding::Dense(_) | Encoding::Sealed(_) => 0,
        };
        self.scales_offset(blocks) + block * PAGE_TOKENS
    }

    /// The byte offset of a sealed head's mean.
    #[inline]
    pub fn mean_offset(&self, head: usize) -> usize {
        self.scales_offset(self.kv_heads) + head * self.stride() * 2
    }

    /// The byte offset of a sealed head's unit.
    #[inline]
    pub fn unit_offset(&self, head: usize) -> usize {
        self.mean_offset(self.kv_heads) + head * 4
    }

    /// The size of a page: a multiple of 64. From 32 KiB, where that costs next to nothing, it is
    /// one of 128, so that no run of codes straddles two of a GPU's cache lines.
    pub fn page_bytes(&self) -> usize {
        match self.ty.encoding() {
            Encoding::Dense(_) => self.dense_offset(self.kv_heads, 0),
            Encoding::Blocks(format) => self.columns() / format.values * format.bytes * PAGE_TOKENS,
            Encoding::Sealed(_) => match self.unit_offset(self.kv_heads) {
                small @ ..32_768 => small.next_multiple_of(64),
                large => large.next_multiple_of(128),
            },
        }
    }
}

/// One layer's cache: key pages, value pages, and a *slot* for each sequence.
///
/// A slot holds what the sealed types keep in f16, and is empty for the others:
///
/// 1. for sealed keys, `[kv_heads][4 sinks + 128 rows of the open page][stride]`;
/// 2. the same for sealed values;
/// 3. for sealed keys, `[kv_heads][128][stride]`: for each row of the open page, the query of
///    head `position % group` of the group, from which the encoder learns what later queries read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheLayout {
    key: PageLayout,
    value: PageLayout,
}

impl CacheLayout {
    /// The layout for these types and this shape.
    pub fn new(
        key: CacheType,
        value: CacheType,
        kv_heads: usize,
        head_size: usize,
    ) -> Result<Self, Error> {
        Ok(Self {
            key: PageLayout::new(key, Side::Key, kv_heads, head_size)?,
            value: PageLayout::new(value, Side::Value, kv_heads, head_size)?,
        })
    }

    /// The pages of one side.
    #[inline]
    pub fn page(&self, side: Side) -> &PageLayout {
        match side {
            Side::Key => &self.key,
            Side::Value => &self.value,
        }
    }

    /// The number of KV heads.
    #[inline]
    pub fn kv_heads(&self) -> usize {
        self.key.kv_heads
    }

    /// The size of a head before padding.
    #[inline]
    pub fn head_size(&self) -> usize {
        self.key.head_size
    }

    /// Whether either side is sealed, so that a full page cannot be reopened.
    pub fn is_sealed(&self) -> bool {
        self.key.ty.is_sealed() || self.value.ty.is_sealed()
    }

    /// The size of `rows` f16 rows of a side; nothing when it is not sealed.
    #[inline]
    fn f16_bytes(&self, side: Side, rows: usize) -> usize {
        let page = self.page(side);
        if page.ty.is_sealed() { rows * page.stride() * 2 } else { 0 }
    }

    /// The byte offset in a slot of a head's [`SINK_TOKENS`] sink rows.
    #[inline]
    pub fn sinks_offset(&self, side: Side, head: usize) -> usize {
        let start = match side {
            Side::Key => 0,
            Side::Value => self.sinks_offset(Side::Key, self.kv_heads()),
        };
        start + self.f16_bytes(side, head * (SINK_TOKENS + PAGE_TOKENS))
    }

    /// The byte offset in a slot of a row of the open page.
    #[inline]
    pub fn open_offset(&self, side: Side, head: usize, row: usize) -> usize {
        self.sinks_offset(side, head) + self.f16_bytes(side, SINK_TOKENS + row)
    }

    /// The byte offset in a slot of the query kept for a row of the open page.
    #[inline]
    pub fn query_offset(&self, head: usize, row: usize) -> usize {
        self.sinks_offset(Side::Value, self.kv_heads())
            + self.f16_bytes(Side::Key, head * PAGE_TOKENS + row)
    }

    /// The size of a slot: a multiple of 64, and 0 when neither side is sealed.
    #[inline]
    pub fn slot_bytes(&self) -> usize {
        self.query_offset(self.kv_heads(), 0)
    }

    /// The size of a cache with this many pages and slots.
    pub fn bytes(&self, pages: usize, slots: usize) -> u64 {
        let page_bytes = (self.key.page_bytes() + self.value.page_bytes()) as u64;
        (pages as u64)
            .saturating_mul(page_bytes)
            .saturating_add((slots as u64).saturating_mul(self.slot_bytes() as u64))
    }
}
