//! One unpack routine for each quantised weight type.
//!
//! Weights are read where the file has them. Each lane takes one row, so a routine reads like
//! scalar code on 32-bit words, and its result suits the matvec and the matmul alike.

mod grids;
mod k_quants;
mod levels;
mod linear;

use fearless_simd::prelude::*;
use kvern_formats::WeightType;

pub use self::grids::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
pub use self::k_quants::{KQuant, Q2K, Q3K, Q6K};
pub use self::levels::{Iq4Nl, Iq4Xs, Mxfp4, Nvfp4};
pub use self::linear::{Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use crate::isa::{Isa, LaneRows, Registers, joined};

/// The number of values that share a scale in the activations.
pub const RUN: usize = 32;

const NIBBLES: u32 = 0x0f0f_0f0f;

/// What kind of codes a type has. A weight is `scale * code + offset`.
#[derive(Clone, Copy, PartialEq)]
pub enum Codes {
    /// Below 16, with one scale for the run.
    Nibbles,
    /// Below 32, with one scale for the run.
    Small,
    /// Below 64, with a scale for each half of the run.
    Halved,
    /// Signed bytes plus [`Isa::BIAS`], with one scale for the run.
    Wide,
    /// Below 128, with a scale for each half of the run.
    LargeHalved,
}

impl Codes {
    /// How many quads of codes [`Isa::dot_short`] can sum.
    pub const fn short_quads(self) -> usize {
        match self {
            Self::Nibbles => 8,
            Self::Small => 4,
            Self::Halved => 2,
            Self::Wide | Self::LargeHalved => 1,
        }
    }

    /// How many scales a run has.
    pub const fn parts(self) -> usize {
        match self {
            Self::Nibbles | Self::Small | Self::Wide => 1,
            Self::Halved | Self::LargeHalved => 2,
        }
    }
}

/// [`RUN`] weights of as many rows as a register has lanes.
#[derive(Clone, Copy)]
pub struct Run<R: Registers> {
    pub quads: [R::Ints; 8],
    /// The second of each is used only by the codes with two [`Codes::parts`].
    pub scales: [R::Floats; 2],
    pub offsets: [R::Floats; 2],
}

impl<S: Isa> Run<S> {
    #[inline(always)]
    fn new(quads: [S::u32s; 8], scale: S::f32s, offset: S::f32s) -> Self {
        Self { quads, scales: [scale; 2], offsets: [offset; 2] }
    }

    /// A run whose weights are `scale * (code - zero)`.
    #[inline(always)]
    fn centred(quads: [S::u32s; 8], scales: [S::f32s; 2], zero: f32) -> Self {
        Self { quads, scales, offsets: [scales[0] * -zero, scales[1] * -zero] }
    }
}

/// Takes runs as they are unpacked.
pub trait Sink<S: Isa> {
    /// `index` counts runs from the start of the block.
    fn take(&mut self, index: usize, run: Run<S>);
}

pub trait Unpack {
    const TYPE: WeightType;
    const CODES: Codes;
    /// The size of a block, and the runs in it.
    const BYTES: usize = Self::TYPE.block_bytes();
    const RUNS: usize = Self::TYPE.block_values() / RUN;

    /// Gives each run of one block to `sink`.
    fn block<S: Isa>(simd: S, block: LaneRows<'_, S>, sink: &mut impl Sink<S>);
}

/// A small block of `bytes`: the two words before its last 16 bytes, and the nibbles in those.
/// Values 0 to 15 are the low nibbles, and 16 to 31 the high ones.
#[inline(always)]
fn header_and_nibbles<S: Isa>(
    block: LaneRows<'_, S>,
    bytes: usize,
) -> ([S::u32s; 2], [S::u32s; 8]) {
    // One wide read that starts in the block before is quicker than two narrow ones.
    let (header, words) = match block.extended_back(32 - bytes) {
        Some(window) => {
            let [_, _, first, second, words @ ..] = window.eight_words(0);
            ([first, second], words)
        }
        None => {
            let [first, second, ..] = block.words(0);
            let header = match bytes - 16 {
                1 => [first, first << 24],
                2 => [first, first << 16],
                4 => [first, first],
                6 => [first << 16, (first >> 16) | (second << 16)],
                _ => [first, second],
            };
            (header, block.words(bytes - 16))
        }
    };
    (header, low_then_high::<S>(words))
}

/// The low nibbles of 16 bytes, and then the high ones.
#[inline(always)]
fn low_then_high<S: Isa>(words: [S::u32s; 4]) -> [S::u32s; 8] {
    let mut quads = joined(words, words);
    for i in 0..8 {
        quads[i] = (quads[i] >> (i as u32 / 4 * 4)) & NIBBLES;
    }
    quads
}

/// Fills each word with its own byte at `index`.
#[inline(always)]
fn repeat_byte<S: Isa>(simd: S, words: S::u32s, index: usize) -> S::u32s {
    let mut sources = S::u32s::splat(simd, 0);
    for lane in 0..S::LANES {
        sources[lane] = 0x0101_0101 * (lane % 4 * 4 + index) as u32;
    }
    words.to_bytes().swizzle_dyn_within_blocks(sources.to_bytes()).bitcast()
}

/// Adds `amount` to value `i` where bit `i` of `bits` is set.
#[inline(always)]
fn add_where_set<S: Isa>(
    simd: S,
    mut quads: [S::u32s; 8],
    bits: S::u32s,
    amount: u8,
) -> [S::u32s; 8] {
    for i in 0..8 {
        let byte = repeat_byte(simd, bits, i / 2).to_bytes();
        let wanted = S::u32s::splat(simd, 0x0804_0201 << (i % 2 * 4)).to_bytes();
        let codes = quads[i].to_bytes();
        quads[i] = (byte & wanted).simd_eq(0).select(codes, codes + amount).bitcast();
    }
    quads
}

/// Byte `index` of some words, and above it those that follow in its word.
#[inline(always)]
fn from_byte<S: Isa>(words: &[S::u32s], index: usize) -> S::u32s {
    words[index / 4] >> (index as u32 % 4 * 8)
}

/// A table of 16 bytes, once for each 128 bits of the widest vector.
type NibbleTable = [u8; 64];

/// Replaces each code, which must be below 16, by its entry in `table`.
#[inline(always)]
fn look_up<S: Isa>(simd: S, table: &NibbleTable, mut quads: [S::u32s; 8]) -> [S::u32s; 8] {
    let table = S::u8s::from_slice(simd, &table[..4 * S::LANES]);
    for quad in &mut quads {
        *quad = table.swizzle_dyn_within_blocks(quad.to_bytes()).bitcast();
    }
    quads
}

/// The table of `levels`, each plus `zero`.
const fn nibble_table(levels: [i8; 16], zero: u8) -> NibbleTable {
    let mut table = [0; 64];
    let mut i = 0;
    while i < table.len() {
        table[i] = zero.wrapping_add_signed(levels[i % 16]);
        i += 1;
    }
    table
}
