//! A file is written as a draft beside its place, and then renamed. A process that is killed leaves
//! its draft, so each save first clears those of its folder that nobody is writing.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use tempfile::NamedTempFile;

use super::header::MAGIC;

const PREFIX: &str = ".kvern-";
const RANDOM_CHARACTERS: usize = 6;
/// An empty draft may have been made this very moment, and not be locked yet.
const LOCKING_TIME: Duration = Duration::from_secs(60);

/// A new draft, which is locked for as long as it is open.
pub(super) fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(".".as_ref());
    // Saving does not depend on the clearing, so its failures are ignored.
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_abandoned(&entry).unwrap_or(false) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let draft =
        tempfile::Builder::new().prefix(PREFIX).rand_bytes(RANDOM_CHARACTERS).tempfile_in(folder);
    // tempfile's message would name the draft, which means nothing to the user.
    let draft = draft.map_err(|error| error.kind())?;
    // Where a file system has no locks, nobody can show a draft to be abandoned either.
    let _ = draft.as_file().lock();
    Ok(draft)
}

fn is_abandoned(entry: &fs::DirEntry) -> io::Result<bool> {
    let name = entry.file_name();
    let random = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
    if random.is_none_or(|random| random.len() != RANDOM_CHARACTERS)
        || !entry.file_type()?.is_file()
    {
        return Ok(false);
    }
    let file = File::open(entry.path())?;
    let mut start = Vec::new();
    (&file).take(MAGIC.len() as u64).read_to_end(&mut start)?;
    let is_old = file.metadata()?.modified()?.elapsed().is_ok_and(|age| age > LOCKING_TIME);
    Ok((start == MAGIC || (start.is_empty() && is_old)) && file.try_lock().is_ok())
}
