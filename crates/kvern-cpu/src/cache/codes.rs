//! Strips of codes: packing them, and expanding them to bytes for the dot products.

use fearless_simd::prelude::*;
use fearless_simd::u8x16;
use kvern_formats::{CacheType, Encoding, PAGE_TOKENS, STRIP_COLUMNS, Side, low_bits};

use crate::isa::{Isa, vectorized};
use crate::vector::load_words;

/// A format's levels as biased bytes: code `c` stands for `step * (bytes[c] - bias)`.
pub struct ByteTable {
    bytes: [u8; 16],
    bits: usize,
    pub step: f32,
}

impl ByteTable {
    pub fn new(ty: CacheType, bias: u8) -> Self {
        let (levels, step): (Vec<i8>, f32) = match ty.encoding() {
            Encoding::Sealed(format) if !format.is_even_grid() => {
                ((0..1 << format.bits).map(|code| format.level(code)).collect(), 1.0)
            }
            Encoding::Blocks(format) if !format.levels.is_empty() => {
                // Some way of spreading the levels over the bytes rounds them least, and for a
                // uniform grid not at all.
                let largest = ty.encoding().largest_level();
                let error = |step: &f32| {
                    format
                        .levels
                        .iter()
                        .map(|level| (level - (level / step).round() * step).powi(2))
                        .sum::<f32>()
                };
                let steps = (96..=127u8).map(|top| largest / f32::from(top));
                let step = steps.min_by(|a, b| error(a).total_cmp(&error(b))).unwrap_or(1.0);
                (
                    format.levels.iter().map(|level| (level / step).round() as i8).collect(),
                    step * format.gain,
                )
            }
            Encoding::Sealed(_) | Encoding::Blocks(_) | Encoding::Dense(_) => (Vec::new(), 1.0),
        };
        let mut bytes = [0; 16];
        bytes.iter_mut().zip(levels).for_each(|(byte, level)| *byte = level as u8 ^ bias);
        Self { bytes, bits: ty.bits(), step }
    }

    /// Expands the first `rows` rows, a multiple of 32, of some strips to quads of biased bytes:
    /// `[columns / 4, PAGE_TOKENS]` for keys, and `[rows / 4, columns]` for values.
    #[inline(never)]
    pub fn expand<S: Isa>(
        &self,
        simd: S,
        side: Side,
        strips: &[u8],
        rows: usize,
        tile: &mut [u32],
    ) {
        vectorized!(
            simd,
            match self.bits {
                2 => self.expand_bits::<S, 2>(simd, side, strips, rows, tile),
                3 => self.expand_bits::<S, 3>(simd, side, strips, rows, tile),
                4 => self.expand_bits::<S, 4>(simd, side, strips, rows, tile),
                6 => self.expand_bits::<S, 6>(simd, side, strips, rows, tile),
                _ => self.expand_bits::<S, 8>(simd, side, strips, rows, tile),
            }
        );
    }

    #[inline(always)]
    fn expand_bits<S: Isa, const BITS: usize>(
        &self,
        simd: S,
        side: Side,
        strips: &[u8],
        rows: usize,
        tile: &mut [u32],
    ) {
        let table = S::u8s::block_splat(u8x16::from_slice(simd, &self.bytes));
        let strip_bytes = 4 * PAGE_TOKENS * BITS;
        let columns = strips.len() / strip_bytes * STRIP_COLUMNS;
        for (index, strip) in strips.chunks_exact(strip_bytes).enumerate() {
            for lane in (0..rows).step_by(S::LANES) {
                match side {
                    Side::Key => {
                        let quads = &mut tile[8 * index * PAGE_TOKENS + lane..];
                        expand_runs::<S, BITS>(
                            simd,
                            table,
                            &strip[4 * lane..],
                            PAGE_TOKENS,
                            quads,
                            PAGE_TOKENS,
                        );
                    }
                    Side::Value => {
                        let (run, column) = (lane / STRIP_COLUMNS, lane % STRIP_COLUMNS);
                        let words = &strip[4 * (run * BITS * STRIP_COLUMNS + column)..];
                        let quads = &mut tile[8 * run * columns + index * STRIP_COLUMNS + column..];
                        expand_runs::<S, BITS>(simd, table, words, STRIP_COLUMNS, quads, columns);
                    }
                }
            }
        }
    }
}

/// Expands one run in each lane. Its words are `word_stride` words apart.
#[inline(always)]
fn expand_runs<S: Isa, const BITS: usize>(
    simd: S,
    table: S::u8s,
    words: &[u8],
    word_stride: usize,
    quads: &mut [u32],
    quad_stride: usize,
) {
    let (words, quads) = (
        &words[..4 * ((BITS - 1) * word_stride + S::LANES)],
        &mut quads[..7 * quad_stride + S::LANES],
    );
    for quad in 0..8 {
        let (word, shift, mask) = low_field(BITS, quad);
        let mut codes = (load_words(simd, &words[4 * word * word_stride..]) >> shift) & mask;
        if let Some((word, shift, mask)) = high_field(BITS, quad) {
            let high = (load_words(simd, &words[4 * word * word_stride..]) >> shift) & mask;
            codes |= high << low_bits(BITS) as u32;
        }
        let bytes = match BITS {
            8 => codes ^ u32::from_le_bytes([S::BIAS; 4]),
            6 => (codes << 2) ^ u32::from_le_bytes([S::BIAS ^ 2; 4]),
            _ => table.swizzle_dyn_within_blocks(codes.to_bytes()).bitcast(),
        };
        bytes.store_slice(&mut quads[quad * quad_stride..][..S::LANES]);
    }
}

/// The word, shift and mask of some bits of a quad's codes.
type Field = (usize, u32, u32);

#[inline(always)]
fn field(first_word: usize, width: usize, quad: usize) -> Field {
    (first_word + quad * width / 8, (quad * width % 8) as u32, 0x0101_0101 * ((1 << width) - 1))
}

#[inline(always)]
fn low_field(bits: usize, quad: usize) -> Field {
    field(0, low_bits(bits), quad)
}

/// The top bits of a three-bit or a six-bit code.
#[inline(always)]
fn high_field(bits: usize, quad: usize) -> Option<Field> {
    let low = low_bits(bits);
    (low < bits).then(|| field(low, bits - low, quad))
}

/// The first `bits` words hold a run of 32 codes.
#[inline(always)]
pub fn pack_run(bits: usize, codes: &[u8; 32]) -> [u32; 8] {
    let mut words = [0; 8];
    for (quad, codes) in codes.as_chunks().0.iter().enumerate() {
        let (codes, (word, shift, mask)) = (u32::from_le_bytes(*codes), low_field(bits, quad));
        words[word] |= (codes & mask) << shift;
        if let Some((word, shift, mask)) = high_field(bits, quad) {
            words[word] |= (codes >> low_bits(bits) & mask) << shift;
        }
    }
    words
}

/// Replaces the 32 codes that one row has in a strip.
#[inline(always)]
pub fn write_row(side: Side, bits: usize, strip: &mut [u32], row: usize, codes: &[u8; 32]) {
    if side == Side::Key {
        let words = pack_run(bits, codes);
        return (0..bits).for_each(|word| strip[word * PAGE_TOKENS + row] = words[word]);
    }
    // A row of values has the same few bits in each of 32 neighbouring words.
    let run = &mut strip[row / 32 * bits * STRIP_COLUMNS..];
    let (quad, byte) = (row % 32 / 4, row as u32 % 4);
    let mut replace = |word: usize, shift: u32, mask: u32, dropped: u32| {
        let shift = 8 * byte + shift;
        for (word, &code) in run[word * STRIP_COLUMNS..][..STRIP_COLUMNS].iter_mut().zip(codes) {
            *word = *word & !(mask << shift) | (u32::from(code) >> dropped & mask) << shift;
        }
    };
    let (word, shift, mask) = low_field(bits, quad);
    replace(word, shift, mask & 0xff, 0);
    if let Some((word, shift, mask)) = high_field(bits, quad) {
        replace(word, shift, mask & 0xff, low_bits(bits) as u32);
    }
}

/// Copies the codes of a block of four rows, in each of some strips, to another block's place.
#[inline(always)]
pub fn copy_block(
    side: Side,
    bits: usize,
    from: &[u32],
    from_block: usize,
    to: &mut [u32],
    to_block: usize,
) {
    if side == Side::Key {
        // Each word of a strip lies beside the same word of the next row.
        for (from, to) in from.chunks_exact(PAGE_TOKENS).zip(to.chunks_exact_mut(PAGE_TOKENS)) {
            to[4 * to_block..][..4].copy_from_slice(&from[4 * from_block..][..4]);
        }
        return;
    }
    // A block of values is one quad: the same bits of each byte, in 32 neighbouring words.
    let fields = |block: usize| {
        let (run, quad) = (block / 8 * bits, block % 8);
        let fields = std::iter::once(low_field(bits, quad)).chain(high_field(bits, quad));
        fields.map(move |(word, shift, mask)| (run + word, shift, mask))
    };
    let pairs = fields(from_block).zip(fields(to_block));
    for ((from_word, from_shift, mask), (to_word, to_shift, _)) in pairs {
        let strip_words = PAGE_TOKENS * bits;
        for (from, to) in from.chunks_exact(strip_words).zip(to.chunks_exact_mut(strip_words)) {
            let from = &from[from_word * STRIP_COLUMNS..][..STRIP_COLUMNS];
            for (to, from) in to[to_word * STRIP_COLUMNS..][..STRIP_COLUMNS].iter_mut().zip(from) {
                *to = *to & !(mask << to_shift) | (from >> from_shift & mask) << to_shift;
            }
        }
    }
}
