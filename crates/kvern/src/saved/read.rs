//! Checks a saved sequence from end to end, and only then puts it in the cache.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{Batch, PagePool};

use super::arrays::{are_finite, arrays, resumable, window_pages};
use super::header::Header;
use super::{Saved, file_error, refusal};
use crate::sequence::Checkpoint;
use crate::{CacheType, Result, SequenceId, Session};

const CHECKSUM_BYTES: u64 = 4;

/// An open file that a session can restore. Saving to its path meanwhile does not change it.
pub(crate) struct CheckedFile<'a> {
    path: &'a Path,
    /// At the first array.
    reader: BufReader<File>,
    header: Header,
    bytes: u64,
}

impl<'a> CheckedFile<'a> {
    pub fn open(path: &'a Path, session: &Session) -> Result<Self> {
        Self::check(path, session).map_err(|cause| file_error(path, cause))
    }

    pub fn tokens(&self) -> usize {
        self.header.tokens.len()
    }

    fn check(path: &'a Path, session: &Session) -> io::Result<Self> {
        // Opening a pipe would wait for its writer.
        if !path.metadata()?.is_file() {
            return Err(refusal("it is not a file"));
        }
        let file = File::open(path)?;
        let bytes = file.metadata()?.len();
        let mut reader = BufReader::with_capacity(1 << 16, file);
        Header::check_version(&mut reader)?;
        // Before the header, so that damage is not mistaken for another model.
        check_sum(&mut reader, bytes)?;
        let header = Header::read(&mut reader)?;
        header.check(session)?;

        let (start, arrays) = (reader.stream_position()?, arrays(session, &header));
        let slot_bytes = session.slot_rows_bytes(header.tokens.len());
        let sizes =
            arrays.iter().map(|array| array.item_bytes as u64 * array.positions.len() as u64);
        let expected = start + sizes.sum::<u64>() + slot_bytes as u64 + CHECKSUM_BYTES;
        if bytes != expected {
            return Err(refusal(format!("it has {bytes} bytes, and its tokens take {expected}")));
        }
        let mut item = Vec::new();
        let mut check_next = |size, is_finite: &dyn Fn(&[u8]) -> bool| {
            item.resize(size, 0);
            reader.read_exact(&mut item)?;
            if is_finite(&item) { Ok(()) } else { Err(refusal("a number in it is not finite")) }
        };
        for array in &arrays {
            for _ in &array.positions {
                check_next(array.item_bytes, &|item| array.is_finite(item))?;
            }
        }
        check_next(slot_bytes, &|rows| are_finite(CacheType::F16, rows))?;
        reader.seek(SeekFrom::Start(start))?;
        Ok(Self { path, reader, header, bytes })
    }

    /// `session` is the one that it was checked for.
    pub fn load(mut self, session: &mut Session, sequence: SequenceId) -> Result<Saved> {
        session.rewind(sequence, 0)?;
        let outcome = self.take_room(session, sequence).and_then(|()| self.copy(session, sequence));
        if outcome.is_err() {
            session.rewind(sequence, 0)?;
        }
        outcome.map(|()| Saved { tokens: self.tokens(), bytes: self.bytes })
    }

    /// Gives an empty sequence the file's tokens and checkpoints, with pages and states to fill.
    fn take_room(&self, session: &mut Session, sequence: SequenceId) -> Result<()> {
        let (header, length) = (&self.header, self.tokens());
        let in_window = window_pages(session, header);
        let states = if session.retention.has_state { resumable(header) } else { Vec::new() };
        session.reserve(sequence, length)?;
        let Session { executor, pool, sequences, retention, .. } = session;
        pool.ensure_free_states(&mut **executor, states.len())?;
        let mut taken = Vec::new();
        pool.extend_table(&mut **executor, PagePool::Window, &mut taken, in_window.len())?;

        let held = &mut sequences[sequence.slot];
        if retention.window.is_some() {
            held.window_pages.resize(length.div_ceil(PAGE_TOKENS), Batch::NO_PAGE);
        }
        in_window.into_iter().zip(taken).for_each(|(index, page)| held.window_pages[index] = page);
        let states = Vec::from_iter(states.iter().map(|_| pool.take_state()));
        held.state = states.last().copied();
        for (index, &(position, is_pinned)) in header.checkpoints.iter().enumerate() {
            let state = states.get(index).copied();
            held.checkpoints.push(Checkpoint { position, state, is_pinned });
        }
        held.tokens.extend(&header.tokens);
        Ok(())
    }

    fn copy(&mut self, session: &mut Session, sequence: SequenceId) -> Result<()> {
        let (length, arrays) = (self.tokens(), arrays(session, &self.header));
        let mut read = |bytes: &mut Vec<u8>, size| {
            bytes.resize(size, 0);
            self.reader.read_exact(bytes).map_err(|cause| file_error(self.path, cause))
        };
        let mut bytes = Vec::new();
        for array in arrays {
            for (first, count) in array.runs(&session.sequences[sequence.slot]) {
                read(&mut bytes, count * array.item_bytes)?;
                let offset = first * array.item_bytes;
                session.executor.write_cache(array.cache, array.region, offset, &bytes)?;
            }
        }
        read(&mut bytes, session.slot_rows_bytes(length))?;
        session.write_slot(sequence.slot, length, &bytes)?;
        Ok(session.executor.finish()?)
    }
}

/// Reads the whole file, and goes back to its start.
fn check_sum(reader: &mut BufReader<File>, bytes: u64) -> io::Result<()> {
    reader.rewind()?;
    let mut checksum = crc32fast::Hasher::new();
    let mut body = reader.take(bytes.saturating_sub(CHECKSUM_BYTES));
    while let chunk @ [_, ..] = body.fill_buf()? {
        checksum.update(chunk);
        let count = chunk.len();
        body.consume(count);
    }
    let mut stored = [0; CHECKSUM_BYTES as usize];
    reader.read_exact(&mut stored)?;
    if u32::from_le_bytes(stored) != checksum.finalize() {
        return Err(refusal("its checksum does not match, so it is damaged or cut short"));
    }
    reader.rewind()
}
