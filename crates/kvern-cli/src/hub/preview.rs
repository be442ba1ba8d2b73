//! Finding out from a model's headers whether kvern can run it, before its weights are fetched.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, bail};
use kvern::ModelFiles;
use kvern::model::ErrorKind;

use super::client::{Client, RemoteFile};

/// Enough for the header of a GGUF's first part, which has the vocabulary, and for that of a later one.
const HEAD_BYTES: [u64; 2] = [16 << 20, 1 << 20];

/// For the parts of a GGUF. Each gets a stand-in in `scratch`, with its start and then a hole.
pub fn check_gguf(
    client: &Client,
    commit: &str,
    parts: &[&RemoteFile],
    scratch: &Path,
) -> Result<()> {
    // A small model is fetched as soon as its header.
    if parts.iter().map(|part| part.size).sum::<u64>() <= HEAD_BYTES[0] {
        return Ok(());
    }
    fs::create_dir_all(scratch)?;
    let folder = tempfile::tempdir_in(scratch)?;
    let path_of =
        |part: &RemoteFile| folder.path().join(part.path.rsplit('/').next().unwrap_or(&part.path));
    for (index, part) in parts.iter().enumerate() {
        let mut stand_in = File::create(path_of(part))?;
        client.download_start(commit, part, HEAD_BYTES[index.min(1)], &mut stand_in)?;
        stand_in.set_len(part.size)?;
    }
    refuse_unsupported(&path_of(parts[0]), folder.path())
}

/// For a folder that has its settings, and no weights yet.
pub fn check_folder(snapshot: &Path) -> Result<()> {
    refuse_unsupported(snapshot, snapshot)
}

/// Any other failure may come of what is missing, and waits for the real files.
fn refuse_unsupported(path: &Path, folder: &Path) -> Result<()> {
    match ModelFiles::open(path).and_then(|files| files.model()) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let cause = error.to_string().replace(&folder.display().to_string(), "");
            bail!(
                "{}; its weights were not downloaded",
                cause.trim_start_matches(['/', '\\', ':', ' '])
            )
        }
        _ => Ok(()),
    }
}
