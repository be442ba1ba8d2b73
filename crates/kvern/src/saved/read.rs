//! Checks a saved sequence from end to end, and only then puts it in the cache.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::header::Header;
use super::{Saved, Target, file_error, refusal};
use crate::Result;
use crate::cache::{Cache, Outline};

const CHECKSUM_BYTES: u64 = 4;

/// An open file that a session can restore. Saving to its path meanwhile does not change it.
pub(crate) struct CheckedFile {
    path: PathBuf,
    /// At the start of the snapshot.
    reader: BufReader<File>,
    header: Header,
    bytes: u64,
}

impl CheckedFile {
    pub fn open(path: &Path, target: &Target) -> Result<Self> {
        Self::check(path, target).map_err(|cause| file_error(path, cause))
    }

    pub fn outline(&self) -> &Outline {
        &self.header.outline
    }

    pub fn saved(&self) -> Saved {
        Saved { tokens: self.outline().tokens.len(), bytes: self.bytes }
    }

    fn check(path: &Path, target: &Target) -> io::Result<Self> {
        // Opening a pipe would wait for its writer.
        if !path.metadata()?.is_file() {
            return Err(refusal("it is not a file"));
        }
        let file = File::open(path)?;
        let bytes = file.metadata()?.len();
        let mut reader = BufReader::with_capacity(1 << 16, file);
        Header::read_version(&mut reader)?;
        // Before the header, so that damage is not mistaken for another model.
        check_sum(&mut reader, bytes)?;
        let header = Header::read(&mut reader)?;
        header.check(target)?;

        let start = reader.stream_position()?;
        let expected = start + target.layout.snapshot_bytes(&header.outline) + CHECKSUM_BYTES;
        if bytes != expected {
            return Err(refusal(format!("it has {bytes} bytes, and its tokens take {expected}")));
        }
        if !target.layout.is_snapshot_finite(&header.outline, |piece| reader.read_exact(piece))? {
            return Err(refusal("a number in it is not finite"));
        }
        reader.seek(SeekFrom::Start(start))?;
        Ok(Self { path: path.into(), reader, header, bytes })
    }

    /// The cache is that of the session for which it was checked.
    pub fn load(mut self, cache: &mut Cache, slot: usize) -> Result<Saved> {
        let mut snapshot = cache.begin_import(slot, self.outline())?;
        for len in snapshot.piece_sizes() {
            cache.import_next(&mut snapshot, self.read(len))?;
        }
        Ok(self.saved())
    }

    /// The snapshot's next piece.
    pub fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut piece = vec![0; len];
        self.reader.read_exact(&mut piece).map_err(|cause| file_error(&self.path, cause))?;
        Ok(piece)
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
