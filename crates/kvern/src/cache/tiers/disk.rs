//! The tier on disk: a folder with a file for each page or checkpoint, which several processes may share.
//!
//! The folder is its own index. A file's name is its key, and its time of modification is that of its
//! last use. One thread does all the writing, so that a slow disk holds no request up.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use super::{Bytes, Key, file};

/// The most that waits to be written.
const QUEUE_BYTES: usize = 256 << 20;
/// The folder is measured again after this share of its limit has been written, since others may write
/// too. Making room frees as much more than is needed.
const SLACK: u64 = 16;
/// A partial file that has not changed for so long was left by a process that has ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// What has yet to be written. It can be read meanwhile.
#[derive(Clone, Default)]
struct Queue(Arc<Mutex<HashMap<Key, Bytes>>>);

impl Queue {
    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Bytes>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

enum Order {
    /// With the time of its last use.
    Write(Key, SystemTime),
    Touch(Key, SystemTime),
    Remove(Key),
    Stop,
}

pub(super) struct Disk {
    folder: PathBuf,
    queue: Queue,
    orders: Sender<Order>,
    writer: Option<JoinHandle<()>>,
}

impl Disk {
    /// Makes the folder if need be, and checks that it can be written.
    pub fn open(folder: &Path, limit: u64) -> io::Result<Self> {
        let mut builder = fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        // tempfile's message would name its own file.
        tempfile::tempfile_in(folder).map_err(|error| error.kind())?;
        let (queue, (orders, inbox)) = (Queue::default(), mpsc::channel());
        let writer =
            Writer { folder: folder.into(), limit, used: 0, unmeasured: 0, has_failed: false };
        let own_queue = queue.clone();
        let writer = thread::Builder::new()
            .name("cache writer".into())
            .spawn(move || writer.run(&inbox, &own_queue))?;
        Ok(Self { folder: folder.into(), queue, orders, writer: Some(writer) })
    }

    pub fn contains(&self, key: Key) -> bool {
        self.queued(key).is_some() || file::path(&self.folder, key).is_file()
    }

    pub fn queued(&self, key: Key) -> Option<Bytes> {
        self.queue.lock().get(&key).cloned()
    }

    pub fn is_backed_up(&self) -> bool {
        self.queue.lock().values().map(|bytes| bytes.len()).sum::<usize>() >= QUEUE_BYTES
    }

    pub fn write(&self, key: Key, bytes: Bytes, used: SystemTime) {
        self.queue.lock().insert(key, bytes);
        let _ = self.orders.send(Order::Write(key, used));
    }

    pub fn touch(&self, key: Key, used: SystemTime) {
        let _ = self.orders.send(Order::Touch(key, used));
    }

    pub fn remove(&self, key: Key) {
        self.queue.lock().remove(&key);
        let _ = self.orders.send(Order::Remove(key));
    }

    /// Reads an entry of `len` bytes on a thread of its own. A file that is not that entry is removed.
    pub fn read(&self, key: Key, len: usize) -> Option<JoinHandle<Option<Bytes>>> {
        let path = file::path(&self.folder, key);
        let read = move || match file::read(&path, key, len) {
            Ok(bytes) => Some(Bytes::new(bytes)),
            Err(error) => {
                tracing::warn!(
                    "{} is not used, and its tokens are computed again: {error}",
                    path.display()
                );
                if error.kind() == io::ErrorKind::InvalidData {
                    let _ = fs::remove_file(&path);
                }
                None
            }
        };
        thread::Builder::new().spawn(read).ok()
    }
}

impl Drop for Disk {
    /// Waits for what is queued.
    fn drop(&mut self) {
        let _ = self.orders.send(Order::Stop);
        self.writer.take().map(JoinHandle::join);
    }
}

struct Writer {
    folder: PathBuf,
    limit: u64,
    /// The size of the files, and how much of that has been written since it was measured.
    used: u64,
    unmeasured: u64,
    /// Whether the last write failed. A full disk is logged once.
    has_failed: bool,
}

impl Writer {
    fn run(mut self, orders: &Receiver<Order>, queue: &Queue) {
        let outcome = self.make_room(0);
        self.report(outcome);
        for order in orders {
            match order {
                Order::Write(key, used) => {
                    let bytes = queue.lock().get(&key).cloned();
                    let outcome = bytes.map_or(Ok(()), |bytes| self.write(key, &bytes, used));
                    self.report(outcome);
                    queue.lock().remove(&key);
                }
                // The file may well be gone.
                Order::Touch(key, used) => drop(self.touch(key, used)),
                Order::Remove(key) => drop(fs::remove_file(file::path(&self.folder, key))),
                Order::Stop => return,
            }
        }
    }

    fn report(&mut self, outcome: io::Result<()>) {
        if let (Err(error), false) = (&outcome, self.has_failed) {
            tracing::warn!("prompts cannot be stored in {}: {error}", self.folder.display());
        }
        self.has_failed = outcome.is_err();
    }

    fn touch(&self, key: Key, used: SystemTime) -> io::Result<()> {
        let path = file::path(&self.folder, key);
        // Opening a pipe would wait for its other end.
        if !path.is_file() {
            return Ok(());
        }
        File::options().write(true).open(path)?.set_modified(used)
    }

    fn write(&mut self, key: Key, bytes: &[u8], used: SystemTime) -> io::Result<()> {
        let size = file::size(bytes.len());
        if size > self.limit {
            return Err(io::Error::other(format!(
                "an entry of {size} bytes is over the folder's limit"
            )));
        }
        if file::path(&self.folder, key).is_file() {
            return Ok(());
        }
        if self.used + size > self.limit || self.unmeasured > self.limit / SLACK {
            self.make_room(size)?;
        }
        file::write(&self.folder, key, bytes, used)?;
        self.used += size;
        self.unmeasured += size;
        Ok(())
    }

    /// Measures the folder, and if `size` more would pass the limit, removes the least recently used files.
    fn make_room(&mut self, size: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.folder)?.flatten() {
            let is_whole = entry.file_name().to_str().and_then(file::is_whole);
            let Some((is_whole, metadata)) = is_whole.zip(entry.metadata().ok()) else { continue };
            let used = metadata.modified()?;
            if !is_whole && used.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
                let _ = fs::remove_file(entry.path());
            } else if metadata.is_file() {
                files.push((used, metadata.len(), entry.path()));
            }
        }
        self.used = files.iter().map(|(_, len, _)| len).sum();
        self.unmeasured = 0;
        if self.used + size <= self.limit {
            return Ok(());
        }
        files.sort_unstable();
        for (_, len, path) in files {
            if self.used + size <= self.limit - self.limit / SLACK {
                break;
            }
            match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.used -= len,
            }
        }
        Ok(())
    }
}
