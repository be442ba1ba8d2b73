//! The two small matrix products that attention, rotations and dense weights are built from.
//!
//! Both add `left · right` to `sums`. They hold a few rows of two vectors of sums in registers,
//! and broadcast the left operand against vectors of the right one.

use fearless_simd::prelude::*;

use crate::isa::{ByteDots, Extension, Isa, Registers, vectorized, with_byte_dots};
use crate::rounding::ByteScale;
use crate::vector::{load, splat, store};

/// A row-major table whose rows are `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Table<'a, T> {
    pub values: &'a [T],
    pub stride: usize,
}

impl<T> Table<'_, T> {
    #[inline(always)]
    fn holds(&self, rows: usize, columns: usize) -> bool {
        rows == 0 || (rows - 1) * self.stride + columns <= self.values.len()
    }

    /// # Safety
    ///
    /// The table must hold this row, and `len` elements from this column.
    #[inline(always)]
    unsafe fn at(&self, row: usize, column: usize, len: usize) -> &[T] {
        let start = row * self.stride + column;
        // SAFETY: that is what the caller promises.
        unsafe { self.values.get_unchecked(start..start + len) }
    }
}

/// The `[rows, columns]` sums of a product. `columns` is a multiple of two vectors.
pub struct Sums<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
}

/// Memory that will be wanted after a product. Fetching it bit by bit during the product keeps the
/// memory and the arithmetic busy at once, which a burst of prefetches does not.
#[derive(Clone, Copy)]
pub struct Ahead {
    next: *const u8,
    /// The bits to fetch for each value of the right operand.
    bits: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self { next: std::ptr::null(), bits: 0 };

    pub fn new(start: *const u8, bits: usize) -> Self {
        Self { next: start, bits }
    }

    /// Keeps pace with `values` more of the right operand, during the first block of rows.
    #[inline(always)]
    fn advance(&mut self, registers: impl Registers, first_row: usize, values: usize) {
        if first_row == 0 && self.bits > 0 {
            registers.fetch(self.next);
            self.next = self.next.wrapping_add(values / 8 * self.bits);
        }
    }
}

/// Runs `$body` for each block of `$rows`, with `$first` its first row and `$size` a constant.
macro_rules! for_row_blocks {
    ($isa:ty, $rows:expr, |$first:ident, $size:ident| $body:expr) => {{
        let mut $first = 0;
        while $first < $rows {
            $first += match $rows - $first {
                6.. if <$isa>::ROW_BLOCK == 6 && $rows - $first != 8 => for_row_blocks!(@ $size = 6, $body),
                4.. if <$isa>::ROW_BLOCK >= 4 => for_row_blocks!(@ $size = 4, $body),
                3.. => for_row_blocks!(@ $size = 3, $body),
                2 => for_row_blocks!(@ $size = 2, $body),
                _ => for_row_blocks!(@ $size = 1, $body),
            };
        }
    }};
    (@ $size:ident = $value:literal, $body:expr) => {{
        const $size: usize = $value;
        $body;
        $size
    }};
}
pub(crate) use for_row_blocks;

/// `sums += left · right`, for `left` of `[rows, depth]` and `right` of `[depth, columns]`.
#[inline(always)]
pub fn add_float_product<S: Isa>(
    simd: S,
    left: Table<'_, f32>,
    right: Table<'_, f32>,
    depth: usize,
    sums: Sums<'_>,
    ahead: Ahead,
) {
    add_product_of_rows(simd, left, |row| row, right, depth, sums, ahead);
}

/// As [`add_float_product`], where row `i` of the sums comes from row `left_row(i)` of `left`.
#[inline(never)]
pub fn add_product_of_rows<S: Isa>(
    simd: S,
    left: Table<'_, f32>,
    left_row: impl Fn(usize) -> usize,
    right: Table<'_, f32>,
    depth: usize,
    sums: Sums<'_>,
    ahead: Ahead,
) {
    assert!(right.holds(depth, sums.columns));
    assert!(sums.is_whole(2 * S::LANES));
    vectorized!(simd, {
        let (left, right, depth, mut sums, mut ahead) = (left, right, depth, sums, ahead);
        for column in (0..sums.columns).step_by(2 * S::LANES) {
            for_row_blocks!(S, sums.rows, |first, ROWS| {
                let mut block = [[splat(simd, 0.0); 2]; ROWS];
                let mut factors = [left.values; ROWS];
                for row in 0..ROWS {
                    factors[row] = &left.values[left_row(first + row) * left.stride..][..depth];
                }
                for k in 0..depth {
                    ahead.advance(simd, first, 2 * S::LANES);
                    // SAFETY: the assertions above cover these rows and columns.
                    let pair = unsafe { right.at(k, column, 2 * S::LANES) };
                    let pair = [load(simd, pair), load(simd, &pair[S::LANES..])];
                    for row in 0..ROWS {
                        let factor = splat(simd, factors[row][k]);
                        for half in 0..2 {
                            block[row][half] = pair[half].mul_add(factor, block[row][half]);
                        }
                    }
                }
                for row in 0..ROWS {
                    for half in 0..2 {
                        // SAFETY: likewise.
                        let held =
                            unsafe { sums.at(first + row, column + half * S::LANES, S::LANES) };
                        store::<S>(load(simd, held) + block[row][half], held);
                    }
                }
            });
        }
    });
}

/// The operands of [`add_byte_product`], in quads of bytes along the axis that is summed.
pub struct ByteProduct<'a> {
    /// `[rows, quads]` of signed bytes.
    pub left: Table<'a, u32>,
    /// One for each row, `stride` apart.
    pub left_scales: Table<'a, ByteScale>,
    /// `[quads, columns]` of biased bytes.
    pub right: Table<'a, u32>,
    /// One for each column.
    pub right_steps: &'a [f32],
    pub quads: usize,
    pub ahead: Ahead,
}

/// `sums += left · right`, each scaled by its steps.
#[inline(always)]
pub fn add_byte_product<S: Isa>(
    simd: S,
    extension: Extension,
    product: ByteProduct<'_>,
    sums: Sums<'_>,
) {
    with_byte_dots!(simd, extension, |dots, WIDE| add_byte_dots::<_, WIDE>(dots, product, sums));
}

/// As [`add_byte_product`], with `WIDE` registers of columns at a time.
#[inline(never)]
fn add_byte_dots<D: ByteDots, const WIDE: usize>(
    dots: D,
    product: ByteProduct<'_>,
    sums: Sums<'_>,
) {
    assert!(
        product.left.holds(sums.rows, product.quads)
            && product.right.holds(product.quads, sums.columns)
    );
    assert!(sums.is_whole(WIDE * D::Registers::WIDTH));
    vectorized!(dots, {
        let (ByteProduct { left, left_scales, right, right_steps, quads, mut ahead }, mut sums) =
            (product, sums);
        let (registers, lanes) = (dots.registers(), D::Registers::WIDTH);
        let bias = i32::from(D::BIAS) + i32::from(D::EXTRA_BIAS);
        for_row_blocks!(D, sums.rows, |first, ROWS| {
            let mut scales = [ByteScale::default(); ROWS];
            for row in 0..ROWS {
                scales[row] = left_scales.values[(first + row) * left_scales.stride];
            }
            for column in (0..sums.columns).step_by(WIDE * lanes) {
                let mut block = [[registers.splat_int(0); WIDE]; ROWS];
                for row in 0..ROWS {
                    let start = scales[row].sum.wrapping_mul(-bias);
                    block[row] = [registers.splat_int(start.cast_unsigned()); WIDE];
                }
                for quad in 0..quads {
                    ahead.advance(registers, first, 4 * WIDE * lanes);
                    // SAFETY: the assertions above cover these rows and columns.
                    let words = unsafe { right.at(quad, column, WIDE * lanes) };
                    let mut vectors = [registers.splat_int(0); WIDE];
                    for w in 0..WIDE {
                        vectors[w] = registers.load_ints(&words[w * lanes..]);
                    }
                    for row in 0..ROWS {
                        // SAFETY: likewise.
                        let factor =
                            registers.splat_int(unsafe { left.at(first + row, quad, 1) }[0]);
                        for w in 0..WIDE {
                            block[row][w] = dots.dot_wide(block[row][w], vectors[w], factor);
                        }
                    }
                }
                for w in 0..WIDE {
                    let steps = registers.load_floats(&right_steps[column + w * lanes..]);
                    for row in 0..ROWS {
                        // SAFETY: likewise.
                        let held = unsafe { sums.at(first + row, column + w * lanes, lanes) };
                        let scaled =
                            registers.mul_floats(registers.ints_to_floats(block[row][w]), steps);
                        let step = registers.splat_float(scales[row].step);
                        let total =
                            registers.mul_add_floats(scaled, step, registers.load_floats(held));
                        registers.store_floats(total, held);
                    }
                }
            }
        });
    });
}

impl Sums<'_> {
    /// Whether the slice holds all the sums, in groups of `width` columns.
    #[inline(always)]
    fn is_whole(&self, width: usize) -> bool {
        let table = Table { values: self.values, stride: self.stride };
        table.holds(self.rows, self.columns) && self.columns.is_multiple_of(width)
    }

    /// # Safety
    ///
    /// The sums must be whole, and have this row, and `len` columns from this one.
    #[inline(always)]
    unsafe fn at(&mut self, row: usize, column: usize, len: usize) -> &mut [f32] {
        let start = row * self.stride + column;
        // SAFETY: that is what the caller promises.
        unsafe { self.values.get_unchecked_mut(start..start + len) }
    }
}
