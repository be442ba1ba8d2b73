//! Opens files, and recognises the things that downloads leave in their place.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use kvern_formats::SharedBytes;

use crate::error::{Error, ErrorKind, Result};

/// Maps a whole file.
pub(crate) fn map(path: &Path) -> Result<SharedBytes> {
    let io_error = |error| Error::io(path, &error);
    // Checked before opening, which would block on a pipe.
    let metadata = fs::metadata(path).map_err(io_error)?;
    if !metadata.is_file() {
        return Err(Error::new(
            ErrorKind::Io,
            path,
            "this is not a regular file",
            "check the path",
        ));
    }
    if metadata.len() == 0 {
        return Err(Error::truncated(path, "it is empty"));
    }
    let bytes = SharedBytes::map(&File::open(path).map_err(io_error)?).map_err(io_error)?;
    if bytes.starts_with(b"version https://git-lfs") {
        let cause = "this is a Git LFS pointer, not the file itself";
        return Err(Error::new(
            ErrorKind::Invalid,
            path,
            cause,
            "run `git lfs pull` in its repository",
        ));
    }
    Ok(bytes)
}

/// Maps file `index` (from 0) of the `count` that hold a model's weights.
pub(crate) fn map_shard(path: &Path, index: usize, count: usize) -> Result<SharedBytes> {
    if !path.exists() {
        let cause = format!("part {} of {count} of the model is missing", index + 1);
        return Err(Error::new(ErrorKind::Io, path, cause, "download every part into one folder"));
    }
    map(path)
}

/// Reads a UTF-8 file, less any byte order mark. `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    // A dangling link, as an interrupted download leaves in a cache, is an error, not an absence.
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let bytes = map(path)?;
    let text = str::from_utf8(&bytes).map_err(|error| {
        let cause = format!("byte {} is not UTF-8", error.valid_up_to());
        Error::new(ErrorKind::Invalid, path, cause, "save the file as UTF-8, or download it again")
    })?;
    Ok(Some(text.strip_prefix('\u{feff}').unwrap_or(text).to_owned()))
}

/// The visible files in `folder` with this extension, in order of name.
pub(crate) fn list(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let io_error = |error| Error::io(folder, &error);
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(io_error)? {
        let path = entry.map_err(io_error)?.path();
        if has_extension(&path, extension) && !file_name(&path).starts_with('.') {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

pub(crate) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
