//! One page or checkpoint in a file. `docs/prompt-cache.md` gives the layout, which later releases
//! must go on reading.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Key;

const MAGIC: [u8; 8] = *b"KVERNPAG";
pub(super) const VERSION: u32 = 1;
const HEADER_BYTES: usize = 48;
const EXTENSION: &str = ".kvp";
/// Of a file that is still being written.
const PARTIAL: &str = ".part";

pub(super) fn path(folder: &Path, key: Key) -> PathBuf {
    folder.join(format!("{key}{EXTENSION}"))
}

pub(super) fn size(len: usize) -> u64 {
    (HEADER_BYTES + len) as u64
}

/// Whether a file of this name is whole. `None` if it is none of ours.
pub(super) fn is_whole(name: &str) -> Option<bool> {
    let (key, rest) = name.split_at_checked(2 * size_of::<Key>())?;
    let is_ours = key.bytes().all(|it| it.is_ascii_hexdigit())
        && (rest == EXTENSION || rest.ends_with(PARTIAL));
    is_ours.then_some(rest == EXTENSION)
}

fn header(key: Key, bytes: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &key.0, &crc32fast::hash(bytes).to_le_bytes()].concat()
}

/// Only its owner can read the file. It is not flushed, since one that a crash has torn fails its checksum.
pub(super) fn write(folder: &Path, key: Key, bytes: &[u8], used: SystemTime) -> io::Result<()> {
    let mut file =
        tempfile::Builder::new().prefix(&format!("{key}.")).suffix(PARTIAL).tempfile_in(folder)?;
    file.as_file_mut().write_all(&header(key, bytes))?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().set_modified(used)?;
    file.persist(path(folder, key))?;
    Ok(())
}

/// The `len` bytes that were written under this key.
pub(super) fn read(path: &Path, key: Key, len: usize) -> io::Result<Vec<u8>> {
    let refuse = |cause: &str| Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    let mut file = File::open(path)?;
    if file.metadata()?.len() != size(len) {
        return refuse("it has the wrong size");
    }
    let (mut found, mut bytes) = ([0; HEADER_BYTES], vec![0; len]);
    file.read_exact(&mut found)?;
    file.read_exact(&mut bytes)?;
    if found[..] != header(key, &bytes) {
        return refuse("it is damaged, or is not this page");
    }
    Ok(bytes)
}
