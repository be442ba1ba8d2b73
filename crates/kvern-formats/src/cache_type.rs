//! The cache types: one table row each.

use std::fmt;
use std::str::FromStr;

use crate::{BlockFormat, DenseType, Error, SealedFormat, block, seal};

/// How a cache stores keys or values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
#[non_exhaustive]
pub enum CacheType {
    /// Single precision.
    F32,
    /// Half precision.
    F16,
    /// The upper half of single precision.
    BF16,
    /// kvern's own four-bit pages.
    #[default]
    Kv4,
    /// kvern's own three-bit pages.
    Kv3,
    /// kvern's own two-bit pages.
    Kv2,
    /// llama.cpp's eight-bit blocks of 32.
    Q8_0,
    /// llama.cpp's four-bit blocks of 32.
    Q4_0,
    /// TurboQuant, four bits, in Hadamard-rotated blocks of 32.
    Tbq4_0,
    /// TurboQuant, three bits, in Hadamard-rotated blocks of 32.
    Tbq3_0,
    /// TurboQuant, four bits, in densely rotated blocks of 256.
    Tbq4K,
    /// TurboQuant, three bits, in densely rotated blocks of 256.
    Tbq3K,
    /// PolarQuant, four bits, in Hadamard-rotated blocks of 128.
    Q4Polar,
    /// kvern's own six-bit pages.
    Kv6,
}

/// The three families of cache type. Kernels are written for a family, and take the rest as data.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    /// Floating-point rows.
    Dense(DenseType),
    /// Rows that are coded one at a time, in published blocks.
    Blocks(&'static BlockFormat),
    /// Rows that stay in f16 until their page is full, and are then coded together.
    Sealed(&'static SealedFormat),
}

impl Encoding {
    /// What each code stands for. Empty from six bits on, where no table is needed.
    pub fn levels(self) -> Vec<f32> {
        match self {
            Self::Dense(_) => Vec::new(),
            Self::Blocks(format) => format.levels.to_vec(),
            Self::Sealed(format) if format.is_even_grid() => Vec::new(),
            Self::Sealed(format) => {
                (0..1 << format.bits).map(|code| f32::from(format.level(code))).collect()
            }
        }
    }

    /// The largest magnitude among [`Self::levels`], or that of a signed byte where there are none.
    pub fn largest_level(self) -> f32 {
        self.levels().into_iter().map(f32::abs).reduce(f32::max).unwrap_or(128.0)
    }
}

impl CacheType {
    /// Every type.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Kv4,
        Self::Kv3,
        Self::Kv2,
        Self::Q8_0,
        Self::Q4_0,
        Self::Tbq4_0,
        Self::Tbq3_0,
        Self::Tbq4K,
        Self::Tbq3K,
        Self::Q4Polar,
        Self::Kv6,
    ];

    #[inline]
    const fn facts(self) -> (&'static str, Encoding) {
        match self {
            Self::F32 => ("f32", Encoding::Dense(DenseType::F32)),
            Self::F16 => ("f16", Encoding::Dense(DenseType::F16)),
            Self::BF16 => ("bf16", Encoding::Dense(DenseType::BF16)),
            Self::Kv6 => ("kv6", Encoding::Sealed(&seal::KV6)),
            Self::Kv4 => ("kv4", Encoding::Sealed(&seal::KV4)),
            Self::Kv3 => ("kv3", Encoding::Sealed(&seal::KV3)),
            Self::Kv2 => ("kv2", Encoding::Sealed(&seal::KV2)),
            Self::Q8_0 => ("q8_0", Encoding::Blocks(&block::Q8_0)),
            Self::Q4_0 => ("q4_0", Encoding::Blocks(&block::Q4_0)),
            Self::Tbq4_0 => ("tbq4_0", Encoding::Blocks(&block::TBQ4_0)),
            Self::Tbq3_0 => ("tbq3_0", Encoding::Blocks(&block::TBQ3_0)),
            Self::Tbq4K => ("tbq4_k", Encoding::Blocks(&block::TBQ4_K)),
            Self::Tbq3K => ("tbq3_k", Encoding::Blocks(&block::TBQ3_K)),
            Self::Q4Polar => ("q4_polar", Encoding::Blocks(&block::Q4_POLAR)),
        }
    }

    /// The name that `-ctk` and `-ctv` take.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// The type's family, with its tables.
    #[inline]
    #[doc(hidden)]
    pub const fn encoding(self) -> Encoding {
        self.facts().1
    }

    /// Whether rows are coded a whole page at a time.
    #[inline]
    pub const fn is_sealed(self) -> bool {
        matches!(self.encoding(), Encoding::Sealed(_))
    }

    /// The bits in one code, or in one floating-point value.
    #[inline]
    pub const fn bits(self) -> usize {
        match self.encoding() {
            Encoding::Dense(dense) => 8 * dense.bytes(),
            Encoding::Blocks(format) => format.bits,
            Encoding::Sealed(format) => format.bits,
        }
    }

    pub(crate) fn names() -> String {
        Self::ALL.iter().map(|ty| ty.name()).collect::<Vec<_>>().join(", ")
    }
}

impl FromStr for CacheType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|ty| ty.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::UnknownCacheType(name.to_owned()))
    }
}

impl fmt::Display for CacheType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
