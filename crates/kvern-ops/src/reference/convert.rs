//! `set_rows` and `cpy`, on buffers in the published layouts.

use kvern_formats::{PAGE_TOKENS, to_f16};

use super::{Step, Table};
use crate::{BufferId, Result};

impl Step<'_> {
    pub(super) fn set_rows(&mut self, source: BufferId, target: BufferId) -> Result<()> {
        let rows = self.decode(source, false)?;
        let spec = &self.program.buffers()[target.0];
        let bytes = self.state.buffers[target.0].as_mut_slice();
        for (row, &index) in rows.iter().zip(self.batch.row_indices()) {
            let index = index as usize;
            spec.ty.encode_row(row, &mut bytes[spec.bytes_of(index)..spec.bytes_of(index + 1)])?;
        }
        Ok(())
    }

    pub(super) fn cpy(&mut self, source: BufferId, target: BufferId, qjl: bool) -> Result<()> {
        let rows = self.decode(source, qjl)?;
        let spec = &self.program.buffers()[target.0];
        let bytes = self.state.buffers[target.0].as_mut_slice();
        let Some(layout) = spec.sealed_page() else {
            let mut stored = rows.iter().zip(bytes.chunks_mut(spec.bytes_of(1)));
            return Ok(stored.try_for_each(|(row, bytes)| spec.ty.encode_row(row, bytes))?);
        };
        let stride = layout.stride();
        for (rows, page) in rows.chunks(PAGE_TOKENS).zip(bytes.chunks_mut(layout.page_bytes())) {
            let mut padded = vec![0.0; PAGE_TOKENS * stride];
            for (padded, row) in padded.chunks_mut(stride).zip(rows) {
                padded
                    .iter_mut()
                    .zip(row)
                    .for_each(|(rounded, &value)| *rounded = to_f16(value).to_f32());
            }
            layout.seal(page, 0, &padded, 0, None);
        }
        Ok(())
    }

    /// The rows of a buffer of any type that the batch uses.
    fn decode(&self, id: BufferId, qjl: bool) -> Result<Table> {
        let spec = &self.program.buffers()[id.0];
        let bytes = self.state.buffers[id.0].as_slice();
        let mut rows = vec![vec![0.0; spec.width]; self.batch.rows(spec.rows)];
        for (index, row) in rows.iter_mut().enumerate() {
            let stored = &bytes[spec.bytes_of(index)..];
            match spec.sealed_page() {
                Some(layout) => layout.read_row(stored, index % PAGE_TOKENS, row),
                None => spec.ty.decode_row(&stored[..spec.bytes_of(1)], row, qjl)?,
            }
        }
        Ok(rows)
    }
}
