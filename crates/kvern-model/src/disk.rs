//! Opens files, and recognises the things that downloads leave in their place.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use kvern_formats::SharedBytes;

use crate::error::{Error, ErrorKind, Result};

/// The largest real `tokenizer.json` is a quarter of this.
const MAX_TEXT_BYTES: usize = 128 << 20;
/// What browsers and download tools add to the name of a file that they have not finished.
const UNFINISHED: [&str; 6] =
    ["aria2", "crdownload", "download", "downloadInProgress", "incomplete", "part"];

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
    match stand_in(&bytes) {
        Some((what, advice)) => {
            let cause = format!("this is {what}, not the file itself");
            Err(Error::new(ErrorKind::Invalid, path, cause, advice))
        }
        None => Ok(bytes),
    }
}

/// What a clone, `curl` or `wget` has saved under the file's name, and what to do about it.
fn stand_in(bytes: &[u8]) -> Option<(&'static str, &'static str)> {
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    let starts_with = |texts: &[&str]| texts.iter().any(|text| start.starts_with(text.as_bytes()));
    Some(if starts_with(&["version https://git-lfs"]) {
        ("a Git LFS pointer", "run `git lfs pull` in its repository")
    } else if starts_with(&["<!doctype html", "<html"]) {
        ("a web page", "use its download link, which on Hugging Face has /resolve/ for /blob/")
    } else if starts_with(&["found. redirecting", "temporary redirect"]) {
        ("a server's redirection", "download it again, with -L if you use curl")
    } else if starts_with(&["access to model", "invalid username or", "invalid credentials"]) {
        ("a gated or private repository's refusal", "get access, and download it with your token")
    } else {
        return None;
    })
}

/// Fails if a download into `folder` has not finished. That explains a file that is missing.
pub(crate) fn refuse_unfinished(folder: &Path) -> Result<()> {
    let mut found = UNFINISHED.iter().flat_map(|extension| list(folder, extension)).flatten();
    found.next().map_or(Ok(()), |path| {
        let cause = format!("the download of {} has not finished", file_name(&path));
        Err(Error::new(ErrorKind::Io, folder, cause, "let it finish, or resume it"))
    })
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
    if bytes.len() > MAX_TEXT_BYTES {
        let what = format!("a text file of {} bytes", bytes.len());
        return Err(Error::unsupported(path, what, format!("at most {MAX_TEXT_BYTES}")));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let cause = match bytes[..] {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "the file is in UTF-16".to_owned(),
            _ => format!("byte {} is not UTF-8", error.valid_up_to()),
        };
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
