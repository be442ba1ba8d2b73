//! A sequence in a file: a [`header`], the [`arrays`], the slot's rows, and a CRC-32 of all that.
//! `docs/saved-state.md` gives the layout, which later releases must go on reading.

mod arrays;
mod header;
mod origin;
mod read;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use self::header::Header;
pub(crate) use self::origin::Origin;
pub(crate) use self::read::CheckedFile;
use crate::{Error, Result, SequenceId, Session};

/// The size of a sequence that was saved or restored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Saved {
    /// The tokens that it holds.
    pub tokens: usize,
    /// The size of its file.
    pub bytes: u64,
}

impl Session {
    /// Writes a sequence with its checkpoints to a file, which any device can restore. The file
    /// is replaced whole or not at all, and only its owner can read it.
    ///
    /// A session's first save or restore reads all the weights, to identify the model.
    pub fn save(&mut self, sequence: SequenceId, path: impl AsRef<Path>) -> Result<Saved> {
        let (path, tokens) = (path.as_ref(), self.tokens(sequence)?.to_vec());
        let failed = |cause| file_error(path, cause);
        let (slot, length) = (sequence.slot, tokens.len());
        let checkpoints = self.sequences[slot].checkpoints.iter();
        let checkpoints = checkpoints.map(|kept| (kept.position, kept.is_pinned)).collect();
        let header = Header { identity: self.origin.identity().clone(), tokens, checkpoints };

        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let draft =
            tempfile::NamedTempFile::with_prefix_in(".kvern-", folder.unwrap_or(".".as_ref()));
        // tempfile's message would name the draft, which means nothing to the user.
        let draft = draft.map_err(|error| failed(error.kind().into()))?;
        let (mut writer, mut checksum) =
            (BufWriter::new(draft.as_file()), crc32fast::Hasher::new());
        let mut write = |bytes: &[u8]| {
            checksum.update(bytes);
            writer.write_all(bytes).map_err(failed)
        };
        write(&header.to_bytes())?;
        let mut bytes = Vec::new();
        for array in arrays::arrays(self, &header) {
            let (runs, size) = (array.runs(&self.sequences[slot]), array.item_bytes);
            for (index, &(first, count)) in runs.iter().enumerate() {
                bytes.resize(count * size, 0);
                self.executor.read_cache(array.cache, array.region, first * size, &mut bytes)?;
                if index + 1 == runs.len() {
                    array.clear_unused_rows(&mut bytes[(count - 1) * size..], length);
                }
                write(&bytes)?;
            }
        }
        write(&self.read_slot(slot, length)?)?;

        writer.write_all(&checksum.finalize().to_le_bytes()).map_err(failed)?;
        writer.into_inner().map_err(|error| failed(error.into()))?.sync_all().map_err(failed)?;
        let file = draft.persist(path).map_err(|error| failed(error.into()))?;
        Ok(Saved { tokens: length, bytes: file.metadata().map_err(failed)?.len() })
    }

    /// Replaces a sequence with one that [`Self::save`] wrote under the same model and cache types.
    ///
    /// The whole file is checked first, so one that is refused, with [`Error::SavedState`], changes
    /// nothing. After a failure of the device the sequence is empty.
    pub fn restore(&mut self, sequence: SequenceId, path: impl AsRef<Path>) -> Result<Saved> {
        self.tokens(sequence)?;
        CheckedFile::open(path.as_ref(), self)?.load(self, sequence)
    }
}

/// A fault in what a file holds, as opposed to one in reaching it.
fn refusal(cause: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.into())
}

fn file_error(path: &Path, cause: io::Error) -> Error {
    let path = path.to_owned();
    match cause.kind() {
        io::ErrorKind::InvalidData => Error::SavedState { path, cause: cause.to_string() },
        io::ErrorKind::UnexpectedEof => Error::SavedState { path, cause: "it is cut short".into() },
        _ => Error::File { path, cause },
    }
}
