//! A device's buffers: allocating them, and moving bytes in and out.

use std::collections::VecDeque;
use std::fmt::Display;
use std::ops::Range;
use std::sync::mpsc;

use kvern_ops::{Error, Result};
use wgpu::{BufferUsages, MapMode};

use crate::gpu::Gpu;
use crate::units::mebibytes;

/// The most that goes to or from the device at a time, which bounds the staging memory.
pub(crate) const TRANSFER_BYTES: usize = 16 << 20;

/// Ranges of buffers, whose bytes lie end to end on the host. Each starts at a word, and all but the
/// last are whole words.
pub(crate) type Ranges<'a> = [(&'a wgpu::Buffer, Range<usize>)];

/// The part of a range that one transfer takes.
struct Piece<'a> {
    buffer: &'a wgpu::Buffer,
    offset: u64,
    /// Where it lies among the transfer's bytes.
    place: u64,
    size: u64,
}

/// Cuts ranges into transfers of up to `room` bytes, and gives each with its length.
fn transfers<'a>(
    ranges: &Ranges<'a>,
    room: usize,
) -> impl Iterator<Item = (Vec<Piece<'a>>, usize)> {
    let mut ranges = VecDeque::from_iter(ranges.iter().cloned());
    ranges.retain(|(_, range)| !range.is_empty());
    std::iter::from_fn(move || {
        let (mut pieces, mut filled) = (Vec::new(), 0);
        while let Some((buffer, range)) = ranges.front_mut().filter(|_| filled < room) {
            let len = range.len().min(room - filled);
            let size = len.next_multiple_of(4) as u64;
            pieces.push(Piece { buffer, offset: range.start as u64, place: filled as u64, size });
            filled += len;
            range.start += len;
            if range.start == range.end {
                ranges.pop_front();
            }
        }
        (filled > 0).then_some((pieces, filled))
    })
}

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
        self.create(what, bytes, usage, false)
    }

    fn create(
        &self,
        what: &str,
        bytes: u64,
        usage: BufferUsages,
        mapped_at_creation: bool,
    ) -> Result<wgpu::Buffer> {
        self.attempt(format_args!("allocating {} for {what}", mebibytes(bytes)), || {
            let (label, size) = (Some(what), bytes.max(1).next_multiple_of(16));
            let descriptor = wgpu::BufferDescriptor { label, size, usage, mapped_at_creation };
            Ok(self.device.create_buffer(&descriptor))
        })
    }

    /// A buffer for [`Self::download`] to go through.
    pub fn allocate_readback(&self, bytes: u64) -> Result<wgpu::Buffer> {
        self.allocate_for("reading back", bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    /// A buffer for [`Self::write_tables`].
    pub fn allocate_tables(&self, bytes: u64) -> Result<wgpu::Buffer> {
        self.traits.check_binding("a batch's page tables", bytes)?;
        let access = match self.traits.hides_lost_work {
            true => BufferUsages::MAP_WRITE,
            false => BufferUsages::COPY_DST,
        };
        self.allocate_for("a batch's page tables", bytes, BufferUsages::STORAGE | access)
    }

    /// Replaces a step's tables, before any work that is submitted later.
    ///
    /// If a copy were lost, the step would run on the last one's tables, and write over rows that a
    /// sequence holds. So where one can be, the host writes them itself, once that step has ended.
    pub fn write_tables(&self, buffer: &wgpu::Buffer, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.attempt("writing a step's tables", || {
            if self.traits.hides_lost_work {
                self.map(buffer, MapMode::Write, bytes.len())?;
                return self.write_mapped(buffer, bytes);
            }
            self.queue.write_buffer(buffer, 0, bytes);
            Ok(())
        })
    }

    /// Replaces whole words of a buffer, after all earlier work.
    pub fn upload(&self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.upload_ranges(&[(buffer, offset..offset + bytes.len())], bytes)
    }

    /// The same for several ranges. It waits once for each [`TRANSFER_BYTES`].
    pub fn upload_ranges(&self, ranges: &Ranges<'_>, mut bytes: &[u8]) -> Result<()> {
        for (pieces, len) in transfers(ranges, TRANSFER_BYTES) {
            let staging =
                self.staging(bytes.split_off(..len).expect("the ranges fit the bytes"))?;
            let copies = |encoder: &mut wgpu::CommandEncoder| {
                for Piece { buffer, offset, place, size } in pieces {
                    encoder.copy_buffer_to_buffer(&staging, place, buffer, offset, size);
                }
            };
            self.copy(format_args!("uploading {}", mebibytes(len as u64)), copies, || self.wait())?;
        }
        Ok(())
    }

    /// Fetches ranges after all earlier work. It waits once for each time that they fill `readback`.
    pub fn download(
        &self,
        ranges: &Ranges<'_>,
        readback: &wgpu::Buffer,
        mut bytes: &mut [u8],
    ) -> Result<()> {
        for (pieces, len) in transfers(ranges, readback.size() as usize) {
            let own = bytes.split_off_mut(..len).expect("the ranges fit the bytes");
            let copies = |encoder: &mut wgpu::CommandEncoder| {
                for Piece { buffer, offset, place, size } in pieces {
                    encoder.copy_buffer_to_buffer(buffer, offset, readback, place, size);
                }
            };
            self.copy("reading a result", copies, || self.read_mapped(readback, own))?;
        }
        Ok(())
    }

    /// Submits some copies, and calls `wait`, which must wait for them. Where they could be lost in
    /// silence, one more goes with them, which marks a new buffer if they ran.
    pub fn copy(
        &self,
        action: impl Display,
        copies: impl FnOnce(&mut wgpu::CommandEncoder),
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let receipt = self.traits.hides_lost_work.then(|| self.allocate_readback(4)).transpose()?;
        self.attempt(action, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            copies(&mut encoder);
            if let Some(receipt) = &receipt {
                encoder.copy_buffer_to_buffer(self.mark()?, 0, receipt, 0, receipt.size());
            }
            self.queue.submit([encoder.finish()]);
            wait()
        })?;
        match receipt {
            Some(receipt) if self.read_word(&receipt)? == 0 => Err(self.interruption()),
            _ => Ok(()),
        }
    }

    /// A buffer to copy these bytes from.
    pub fn staging(&self, bytes: &[u8]) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let buffer = self.create("an upload", bytes.len() as u64, usage, true)?;
        self.write_mapped(&buffer, bytes).map(|()| buffer)
    }

    /// Waits for the device, and reads the start of a buffer that can be mapped.
    pub fn read_word(&self, buffer: &wgpu::Buffer) -> Result<u32> {
        let mut word = [0; 4];
        self.attempt("reading a result", || self.read_mapped(buffer, &mut word))?;
        Ok(u32::from_le_bytes(word))
    }

    fn read_mapped(&self, buffer: &wgpu::Buffer, bytes: &mut [u8]) -> Result<()> {
        self.map(buffer, MapMode::Read, bytes.len())?;
        let view = buffer.get_mapped_range(..bytes.len().next_multiple_of(4) as u64);
        let copied = view.map(|view| bytes.copy_from_slice(&view[..bytes.len()]));
        buffer.unmap();
        copied.map_err(|error| self.mapping_failure(&error))
    }

    /// Fills the start of a mapped buffer with whole words, and unmaps it.
    fn write_mapped(&self, buffer: &wgpu::Buffer, bytes: &[u8]) -> Result<()> {
        let view = buffer.get_mapped_range_mut(..bytes.len() as u64);
        let copied = view.map(|mut view| view.copy_from_slice(bytes));
        buffer.unmap();
        copied.map_err(|error| self.mapping_failure(&error))
    }

    /// Waits for the device, and maps the start of a buffer.
    fn map(&self, buffer: &wgpu::Buffer, mode: MapMode, bytes: usize) -> Result<()> {
        // Another thread's wait may be the one that completes the mapping.
        let (sender, mapped) = mpsc::sync_channel(1);
        let size = bytes.next_multiple_of(4) as u64;
        buffer.map_async(mode, ..size, move |result| drop(sender.send(result)));
        self.wait()?;
        let result = mapped.recv().map_err(|error| self.mapping_failure(&error))?;
        result.map_err(|error| self.mapping_failure(&error))
    }

    fn mapping_failure(&self, error: &dyn Display) -> Error {
        Error::Device(format!("{} could not map a buffer: {error}", self.info.name))
    }
}
