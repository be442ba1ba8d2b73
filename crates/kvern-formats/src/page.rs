//! Reading and writing the rows of a page, one value at a time.

use half::f16;

use crate::dense::read_f16;
use crate::{BlockScale, Encoding, PAGE_TOKENS, PageLayout, STRIP_COLUMNS, Side, finite, low_bits};

/// Some of a code's bits: `width` of them, `shift` bits up in byte `byte` of the page.
struct Field {
    byte: usize,
    shift: usize,
    width: usize,
}

impl PageLayout {
    /// Where a code lies, low bits first. Only three and six bits use the second field.
    #[inline(always)]
    fn fields(&self, row: usize, column: usize) -> [Field; 2] {
        let bits = self.ty().bits();
        let strip = column / STRIP_COLUMNS * self.strip_bytes();
        let column = column % STRIP_COLUMNS;
        let (index, first_word, word_step) = match self.side() {
            Side::Key => (column, row, PAGE_TOKENS),
            Side::Value => (row % 32, row / 32 * bits * STRIP_COLUMNS + column, STRIP_COLUMNS),
        };
        let byte = |word: usize| strip + 4 * (first_word + word * word_step) + index % 4;
        let quad = index / 4;
        let field = |first_word: usize, width: usize| Field {
            byte: byte(first_word + quad * width / 8),
            shift: quad * width % 8,
            width,
        };
        let low = low_bits(bits);
        [field(0, low), field(low % bits, bits - low)]
    }

    /// One code of a page of strips.
    pub fn code(&self, page: &[u8], row: usize, column: usize) -> u8 {
        let [low, high] = self.fields(row, column);
        let read =
            |field: &Field| (u32::from(page[field.byte]) >> field.shift) & ((1 << field.width) - 1);
        (read(&low) | read(&high) << low.width) as u8
    }

    /// Replaces one code of a page of strips.
    #[inline]
    pub(crate) fn set_code(&self, page: &mut [u8], row: usize, column: usize, code: u8) {
        let mut rest = u32::from(code);
        for Field { byte, shift, width } in self.fields(row, column) {
            let mask = ((1u32 << width) - 1) << shift;
            page[byte] = (u32::from(page[byte]) & !mask | (rest << shift) & mask) as u8;
            rest >>= width;
        }
    }

    /// Encodes one token's `[kv_heads, head_size]` values into a dense page or a page of blocks.
    /// Panics for the sealed types: see [`Self::seal`].
    pub fn write_row(&self, page: &mut [u8], row: usize, values: &[f32]) {
        let mut padded = vec![0.0; self.columns()];
        for (head, values) in padded.chunks_mut(self.stride()).zip(values.chunks(self.head_size()))
        {
            head.iter_mut().zip(values).for_each(|(stored, &value)| *stored = finite(value));
        }
        self.rotation().forward(&mut padded);
        match self.ty().encoding() {
            Encoding::Dense(dense) => {
                for (head, values) in padded.chunks(self.stride()).enumerate() {
                    dense.encode(values, &mut page[self.dense_offset(head, row)..]);
                }
            }
            Encoding::Blocks(format) => {
                let mut codes = vec![0; format.values];
                for (block, rotated) in padded.chunks(format.values).enumerate() {
                    let scale = format.quantize(rotated, &mut codes);
                    for (i, &code) in codes.iter().enumerate() {
                        self.set_code(page, row, block * format.values + i, code);
                    }
                    page[self.scales_offset(block) + 2 * row..][..2]
                        .copy_from_slice(&scale.d.to_le_bytes());
                    if format.residual_offset.is_some() {
                        page[self.residuals_offset(block) + row] = u8::from(scale.residual);
                    }
                }
            }
            Encoding::Sealed(_) => panic!("{} is written a page at a time", self.ty()),
        }
    }

    /// The `[kv_heads, head_size]` values that one row of a page stands for. A sealed page has
    /// only its mean in the rows of the sinks.
    pub fn read_row(&self, page: &[u8], row: usize, values: &mut [f32]) {
        let stride = self.stride();
        let mut padded = vec![0.0; self.columns()];
        let code = |column: usize| self.code(page, row, column);
        match self.ty().encoding() {
            Encoding::Dense(dense) => {
                for (head, values) in padded.chunks_mut(stride).enumerate() {
                    dense.decode(&page[self.dense_offset(head, row)..], values);
                }
            }
            Encoding::Blocks(format) => {
                for (block, rotated) in padded.chunks_mut(format.values).enumerate() {
                    let codes: Vec<u8> =
                        (0..format.values).map(|i| code(block * format.values + i)).collect();
                    let d = f16::from_f32(read_f16(&page[self.scales_offset(block) + 2 * row..]));
                    format.dequantize(&codes, BlockScale { d, residual: false }, false, rotated);
                }
                self.rotation().inverse(&mut padded);
            }
            Encoding::Sealed(format) => {
                for (head, values) in padded.chunks_mut(stride).enumerate() {
                    let unit: f32 =
                        bytemuck::pod_read_unaligned(&page[self.unit_offset(head)..][..4]);
                    let scale = unit * f32::from(page[self.scales_offset(head) + row]);
                    for (i, value) in values.iter_mut().enumerate() {
                        *value = scale * f32::from(format.level(code(head * stride + i)));
                    }
                    self.rotation().inverse(values);
                    for (i, value) in values.iter_mut().enumerate() {
                        *value += read_f16(&page[self.mean_offset(head) + 2 * i..]);
                    }
                }
            }
        }
        for (values, head) in values.chunks_mut(self.head_size()).zip(padded.chunks(stride)) {
            values.copy_from_slice(&head[..self.head_size()]);
        }
    }
}
