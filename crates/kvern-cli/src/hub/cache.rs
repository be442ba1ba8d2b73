//! One repository in Hugging Face's cache: contents in `blobs/HASH`, links to them in
//! `snapshots/COMMIT/NAME`, and the newest commit in `refs/main`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

use super::client::RemoteFile;
use super::{Repository, select, setting};
use crate::output::note;

/// The folder that holds the cache and the saved token.
pub fn home() -> Option<PathBuf> {
    folder_setting("HF_HOME").or_else(|| {
        let caches = folder_setting("XDG_CACHE_HOME");
        Some(caches.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("huggingface"))
    })
}

fn folder_setting(name: &str) -> Option<PathBuf> {
    let value = setting(name)?;
    match value.strip_prefix("~/") {
        Some(rest) => Some(std::env::home_dir()?.join(rest)),
        None => Some(value.into()),
    }
}

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(repository_id: &str) -> Result<Self> {
        let Some(root) = ["LLAMA_CACHE", "HF_HUB_CACHE"]
            .into_iter()
            .find_map(folder_setting)
            .or_else(|| Some(home()?.join("hub")))
        else {
            bail!("there is no home folder to download to: set HF_HOME");
        };
        let name = format!("models--{}", repository_id.replace('/', "--"));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// A complete model, from the newest snapshot that has one.
    pub fn find(&self, repository: &Repository, wanted: select::Wanted) -> Option<PathBuf> {
        let entries = fs::read_dir(self.folder.join("snapshots")).ok()?.flatten();
        let mut snapshots: Vec<_> = entries.map(|entry| entry.path()).collect();
        snapshots.sort_by_key(|path| path.metadata().and_then(|found| found.modified()).ok());
        let main = fs::read_to_string(self.folder.join("refs/main"));
        snapshots.extend(main.map(|commit| self.snapshot(commit.trim())));
        snapshots.iter().rev().find_map(|snapshot| {
            let names = files_under(snapshot);
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            let selection = repository.select(&names, wanted).ok()?;
            let shards = selection.shards(snapshot).ok()?;
            let mut needed = selection.files.iter().chain(&shards);
            needed.all(|name| names.contains(&name.as_str())).then(|| selection.path(snapshot))
        })
    }

    /// Whether any of a file has been downloaded.
    pub fn has_begun(&self, commit: &str, file: &RemoteFile) -> bool {
        let blob = self.folder.join("blobs").join(file.hash());
        let places =
            [blob.with_extension("incomplete"), blob, self.snapshot(commit).join(&file.path)];
        places.iter().any(|path| path.exists())
    }

    /// Puts a file in a snapshot. If its contents are missing, `download` completes a partial file.
    pub fn obtain(
        &self,
        commit: &str,
        file: &RemoteFile,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let link = self.snapshot(commit).join(&file.path);
        let is_whole = |path: &Path| path.metadata().is_ok_and(|found| found.len() == file.size);
        if is_whole(&link) {
            return Ok(());
        }
        let unwritable = |error| self.unwritable(error);
        let _lock = self.lock(file).map_err(unwritable)?;
        if is_whole(&link) {
            return Ok(());
        }
        let blob = self.folder.join("blobs").join(file.hash());
        if !is_whole(&blob) {
            let partial = blob.with_extension("incomplete");
            download(&mut open_creating(&partial).map_err(unwritable)?)?;
            fs::rename(&partial, &blob).map_err(unwritable)?;
        }
        link_blob(file, &blob, &link).map_err(unwritable)
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        let refs = self.folder.join("refs");
        // A cache that is up to date may be read-only.
        if fs::read_to_string(refs.join("main")).is_ok_and(|found| found == commit) {
            return Ok(());
        }
        let written = fs::create_dir_all(&refs).and_then(|()| fs::write(refs.join("main"), commit));
        written.map_err(|error| self.unwritable(error))
    }

    /// The lock that Hugging Face's tools take too, so that two programs never write one file.
    fn lock(&self, file: &RemoteFile) -> io::Result<File> {
        let lock = open_creating(&self.locks.join(format!("{}.lock", file.hash())))?;
        if lock.try_lock().is_err() {
            note!("hub: waiting for another download of {}", file.path);
            lock.lock()?;
        }
        Ok(lock)
    }

    fn unwritable(&self, error: io::Error) -> anyhow::Error {
        anyhow!("cannot write to {}: {error}; set HF_HOME to another folder", self.folder.display())
    }
}

fn open_creating(path: &Path) -> io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn link_blob(file: &RemoteFile, blob: &Path, link: &Path) -> io::Result<()> {
    link.parent().map(fs::create_dir_all).transpose()?;
    if link.symlink_metadata().is_ok() {
        fs::remove_file(link)?;
    }
    let ups = std::iter::repeat_n("..", file.path.split('/').count() + 1);
    let target: PathBuf = ups.chain(["blobs", file.hash()]).collect();
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    let linked = std::os::windows::fs::symlink_file(target, link);
    // Where there are no symbolic links, the cache's convention is to keep the file in the snapshot.
    linked.or_else(|_| fs::rename(blob, link))
}

/// The files under a folder, named as the Hub names them. Links to nothing are left out.
fn files_under(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(files_under(&entry.path()).iter().map(|file| format!("{name}/{file}")));
        } else if entry.path().is_file() {
            names.push(name);
        }
    }
    names
}
