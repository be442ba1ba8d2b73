//! Rows in the published byte layouts, which is how other engines store and exchange them.

use crate::{BlockFormat, CacheType, Encoding, Error, finite};

impl CacheType {
    /// The size of a published row of `width` values, padded with zeros to whole blocks.
    /// `None` for the sealed types, whose rows exist only inside a page.
    pub fn row_bytes(self, width: usize) -> Option<usize> {
        match self.encoding() {
            Encoding::Dense(dense) => width.checked_mul(dense.bytes()),
            Encoding::Blocks(format) => width.div_ceil(format.values).checked_mul(format.bytes),
            Encoding::Sealed(_) => None,
        }
    }

    fn check_row(self, width: usize, bytes: usize) -> Result<(), Error> {
        match self.row_bytes(width) {
            Some(expected) if expected == bytes => Ok(()),
            Some(expected) => Err(Error::Shape(format!(
                "a {self} row of {width} values takes {expected} bytes, not {bytes}"
            ))),
            None => Err(Error::Shape(format!("{self} codes whole pages, not single rows"))),
        }
    }

    /// Encodes a row into [`Self::row_bytes`] bytes. Input is made [`finite`] first.
    pub fn encode_row(self, values: &[f32], bytes: &mut [u8]) -> Result<(), Error> {
        self.check_row(values.len(), bytes.len())?;
        match self.encoding() {
            Encoding::Dense(dense) => dense.encode(values, bytes),
            Encoding::Blocks(format) => {
                let mut codes = [0; BlockFormat::MAX_VALUES];
                let codes = &mut codes[..format.values];
                for (values, block) in
                    values.chunks(format.values).zip(bytes.chunks_mut(format.bytes))
                {
                    let mut rotated = [0.0; BlockFormat::MAX_VALUES];
                    let rotated = &mut rotated[..format.values];
                    rotated.iter_mut().zip(values).for_each(|(y, &x)| *y = finite(x));
                    format.rotation.forward(rotated);
                    let scale = format.quantize(rotated, codes);
                    format.pack(codes, scale, block);
                }
            }
            Encoding::Sealed(_) => unreachable!("refused by check_row"),
        }
        Ok(())
    }

    /// Decodes a row. `qjl` applies `q4_polar`'s residual bit, and means nothing to other types.
    pub fn decode_row(self, bytes: &[u8], values: &mut [f32], qjl: bool) -> Result<(), Error> {
        self.check_row(values.len(), bytes.len())?;
        match self.encoding() {
            Encoding::Dense(dense) => dense.decode(bytes, values),
            Encoding::Blocks(format) => {
                let mut codes = [0; BlockFormat::MAX_VALUES];
                let mut rotated = [0.0; BlockFormat::MAX_VALUES];
                let (codes, rotated) = (&mut codes[..format.values], &mut rotated[..format.values]);
                for (values, block) in
                    values.chunks_mut(format.values).zip(bytes.chunks(format.bytes))
                {
                    let scale = format.unpack(block, codes);
                    format.dequantize(codes, scale, qjl, rotated);
                    format.rotation.inverse(rotated);
                    values.copy_from_slice(&rotated[..values.len()]);
                }
            }
            Encoding::Sealed(_) => unreachable!("refused by check_row"),
        }
        Ok(())
    }
}
