//! A device's buffers: allocating them, and moving bytes in and out.

use std::collections::VecDeque;
use std::fmt::Display;
use std::ops::Range;
use std::sync::mpsc;

use kvern_ops::{Error, Result};
use wgpu::BufferUsages;

use crate::gpu::{Gpu, mebibytes};

/// The most that goes to or from the device at a time, which bounds the staging memory.
pub(crate) const TRANSFER_BYTES: usize = 16 << 20;

impl Gpu {
    /// A zeroed storage buffer, rounded up to whole vectors.
    pub fn allocate(&self, what: &str, bytes: u64) -> Result<wgpu::Buffer> {
        self.traits.check_binding(what, bytes)?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.allocate_for(what, bytes, usage)
    }

    /// A storage buffer that holds these values.
    pub fn constants(&self, what: &str, values: &[f32]) -> Result<wgpu::Buffer> {
        let buffer = self.allocate(what, size_of_val(values) as u64)?;
        self.upload(&buffer, 0, bytemuck::cast_slice(values)).map(|()| buffer)
    }

    pub fn allocate_for(
        &self,
        what: &str,
        bytes: u64,
        usage: BufferUsages,
    ) -> Result<wgpu::Buffer> {
        self.attempt(format_args!("allocating {} for {what}", mebibytes(bytes)), || {
            Ok(self.device.create_buffer(&wgpu::BufferDescriptor {
                label: Some(what),
                size: bytes.max(1).next_multiple_of(16),
                usage,
                mapped_at_creation: false,
            }))
        })
    }

    /// A buffer for [`Self::download`] to go through.
    pub fn allocate_readback(&self, bytes: u64) -> Result<wgpu::Buffer> {
        self.allocate_for("reading back", bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    /// Replaces whole words of a buffer, before any work that is submitted later.
    pub fn upload(&self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (start, chunk) in (offset..).step_by(TRANSFER_BYTES).zip(bytes.chunks(TRANSFER_BYTES)) {
            self.attempt(format_args!("uploading {}", mebibytes(chunk.len() as u64)), || {
                self.queue.write_buffer(buffer, start as u64, chunk);
                Ok(())
            })?;
            if bytes.len() > TRANSFER_BYTES {
                self.finish()?;
            }
        }
        Ok(())
    }

    /// Fetches ranges of buffers end to end, after all earlier work. Each starts at a word, and all
    /// but the last are whole words. It waits once for each time that they fill `readback`.
    pub fn download(
        &self,
        ranges: &[(&wgpu::Buffer, Range<usize>)],
        readback: &wgpu::Buffer,
        mut bytes: &mut [u8],
    ) -> Result<()> {
        let room = readback.size() as usize;
        let mut ranges = VecDeque::from_iter(ranges.iter().cloned());
        ranges.retain(|(_, range)| !range.is_empty());
        while !ranges.is_empty() {
            self.attempt("reading a result", || {
                let mut encoder = self.device.create_command_encoder(&Default::default());
                let mut filled = 0;
                while let Some((buffer, range)) = ranges.front_mut().filter(|_| filled < room) {
                    let len = range.len().min(room - filled);
                    let size = len.next_multiple_of(4) as u64;
                    encoder.copy_buffer_to_buffer(
                        buffer,
                        range.start as u64,
                        readback,
                        filled as u64,
                        size,
                    );
                    filled += len;
                    range.start += len;
                    if range.start == range.end {
                        ranges.pop_front();
                    }
                }
                self.queue.submit([encoder.finish()]);
                let own = bytes.split_off_mut(..filled).expect("the ranges fit the bytes");
                self.read_back(readback, own)
            })?;
        }
        Ok(())
    }

    /// Waits for the device, and copies the start of `readback`.
    fn read_back(&self, readback: &wgpu::Buffer, bytes: &mut [u8]) -> Result<()> {
        let failed = |error: &dyn Display| {
            Error::Device(format!("{} gave no result: {error}", self.info.name))
        };
        let size = bytes.len().next_multiple_of(4) as u64;
        // Another thread's wait may be the one that completes the mapping.
        let (sender, mapped) = mpsc::sync_channel(1);
        readback.map_async(wgpu::MapMode::Read, ..size, move |result| drop(sender.send(result)));
        self.wait()?;
        mapped.recv().map_err(|error| failed(&error))?.map_err(|error| failed(&error))?;
        let copied = readback
            .get_mapped_range(..size)
            .map(|view| bytes.copy_from_slice(&view[..bytes.len()]));
        readback.unmap();
        copied.map_err(|error| failed(&error))
    }
}
