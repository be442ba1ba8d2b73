//! A sequence in a file: a [`header`], the cache's snapshot of it, and a CRC-32 of all that.
//! `docs/saved-state.md` gives the layout, which later releases must go on reading.

mod draft;
mod header;
mod identity;
mod read;
mod version_1;

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

pub(crate) use self::identity::Origin;
pub(crate) use self::read::CheckedFile;
use crate::cache::{Layout, Outline};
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
        self.save_slot(self.slot_of(sequence)?, path.as_ref())
    }

    /// Replaces a sequence with one that [`Self::save`] wrote under the same model and cache types.
    ///
    /// The whole file is checked first, so one that is refused, with [`Error::SavedState`], changes
    /// nothing. After a failure of the device the sequence is empty.
    pub fn restore(&mut self, sequence: SequenceId, path: impl AsRef<Path>) -> Result<Saved> {
        let slot = self.slot_of(sequence)?;
        CheckedFile::open(path.as_ref(), &Target::of(self))?.load(self.cache_mut(), slot)
    }

    pub(crate) fn save_slot(&mut self, slot: usize, path: &Path) -> Result<Saved> {
        let (origin, cache) = (self.origin(), self.cache_mut());
        let (outline, mut snapshot) = (cache.outline(slot), cache.begin_export(slot));
        write(path, &origin, &outline, || cache.export_next(&mut snapshot))
    }
}

/// Writes the file of a snapshot, whose pieces `next` gives.
pub(crate) fn write(
    path: &Path,
    origin: &Origin,
    outline: &Outline,
    mut next: impl FnMut() -> Result<Option<Vec<u8>>>,
) -> Result<Saved> {
    let failed = |cause| file_error(path, cause);
    let mut piece = Some(header::to_bytes(origin, outline));
    let draft = draft::create_beside(path).map_err(failed)?;
    let mut writer = BufWriter::new(draft.as_file());
    let mut checksum = crc32fast::Hasher::new();
    while let Some(bytes) = piece {
        checksum.update(&bytes);
        writer.write_all(&bytes).map_err(failed)?;
        piece = next()?;
    }

    writer.write_all(&checksum.finalize().to_le_bytes()).map_err(failed)?;
    writer.into_inner().map_err(|error| failed(error.into()))?.sync_all().map_err(failed)?;
    let file = draft.persist(path).map_err(|error| failed(error.into()))?;
    Ok(Saved { tokens: outline.tokens.len(), bytes: file.metadata().map_err(failed)?.len() })
}

/// What a file must suit, so that any thread can check it for a session.
pub(crate) struct Target {
    origin: Arc<Origin>,
    layout: Layout,
    context: usize,
    vocab_size: usize,
}

impl Target {
    pub fn of(session: &Session) -> Self {
        Self {
            origin: session.origin(),
            layout: session.cache().layout().clone(),
            context: session.context(),
            vocab_size: session.vocab_size(),
        }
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
