//! Saving and restoring slots while other requests go on. A thread has the file, and the cache gives or
//! takes a little between two steps.

use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError, TrySendError};
use std::thread::{self, JoinHandle};

use super::Engine;
use super::scheduler::publish;
use crate::cache::{Cache, Snapshot};
use crate::saved::{self, CheckedFile, Target};
use crate::{Error, Result, Saved};

/// About the most that one transfer moves between two steps.
const SLICE_BYTES: usize = 8 << 20;
/// The pieces that lie between the cache and a file's thread.
const QUEUED_PIECES: usize = 16;

/// `None` ends a snapshot.
type Piece = Result<Option<Vec<u8>>>;

pub(super) enum Transfer {
    Exporting {
        snapshot: Snapshot,
        unsent: Option<Piece>,
        pieces: SyncSender<Piece>,
        writer: JoinHandle<Result<Saved>>,
    },
    Writing(JoinHandle<Result<Saved>>),
    Checking(JoinHandle<Result<CheckedFile>>),
    /// Running requests hold the pages that it needs.
    Waiting(Box<CheckedFile>),
    Importing {
        snapshot: Snapshot,
        pieces: Receiver<Result<Vec<u8>>>,
        saved: Saved,
    },
    Ended(Result<Saved>),
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    let cannot_start =
        |error| kvern_ops::Error::OutOfMemory(format!("a thread cannot start: {error}"));
    Ok(thread::Builder::new().name("saved state".into()).spawn(work).map_err(cannot_start)?)
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn cut_short() -> Error {
    Error::Invalid("the transfer was cut short".into())
}

impl Transfer {
    /// Does what can be done without waiting, and says whether that was anything.
    fn advance(self, cache: &mut Cache, sequence: usize) -> Result<(Self, bool)> {
        Ok(match self {
            Self::Exporting { mut snapshot, mut unsent, pieces, writer } => {
                let mut moved = 0;
                while moved < SLICE_BYTES {
                    let piece = unsent.take().unwrap_or_else(|| cache.export_next(&mut snapshot));
                    let len = piece.as_ref().ok().and_then(Option::as_ref).map(Vec::len);
                    match (pieces.try_send(piece), len) {
                        (Ok(()), Some(len)) => moved += len,
                        (Err(TrySendError::Full(piece)), _) => {
                            unsent = Some(piece);
                            break;
                        }
                        _ => return Ok((Self::Writing(writer), true)),
                    }
                }
                (Self::Exporting { snapshot, unsent, pieces, writer }, moved > 0)
            }
            Self::Writing(writer) if writer.is_finished() => (Self::Ended(join(writer)), true),
            Self::Checking(check) if check.is_finished() => {
                (Self::Waiting(join(check)?.into()), true)
            }
            Self::Waiting(mut file) if cache.has_room_for_length(file.saved().tokens) => {
                cache.mark_busy(sequence);
                let (snapshot, saved) =
                    (cache.begin_import(sequence, file.outline())?, file.saved());
                let (sizes, (sender, pieces)) =
                    (snapshot.piece_sizes(), mpsc::sync_channel(QUEUED_PIECES));
                let reader = spawn(move || {
                    sizes.into_iter().try_for_each(|len| sender.send(file.read(len)).ok())
                });
                reader.inspect_err(|_| cache.empty(sequence))?;
                (Self::Importing { snapshot, pieces, saved }, true)
            }
            Self::Importing { mut snapshot, pieces, saved } if !cache.is_spilling(sequence) => {
                let mut moved = 0;
                while moved < SLICE_BYTES && !snapshot.has_ended() {
                    let piece = match pieces.try_recv() {
                        Err(TryRecvError::Empty) => break,
                        piece => piece.unwrap_or_else(|_| Err(cut_short())),
                    };
                    moved += piece.as_ref().map_or(0, Vec::len);
                    cache.import_next(&mut snapshot, piece)?;
                }
                if snapshot.has_ended() {
                    publish(cache, sequence, true);
                    return Ok((Self::Ended(Ok(saved)), true));
                }
                (Self::Importing { snapshot, pieces, saved }, moved > 0)
            }
            waiting => (waiting, false),
        })
    }
}

impl Engine {
    /// Starts what [`Self::save_slot`] does. The slot takes no request until [`Self::step`] has ended
    /// that, which [`Self::take_transfers`] then reports.
    #[doc(hidden)]
    pub fn begin_save(&mut self, slot: usize, path: &Path) -> Result<()> {
        let sequence = self.idle_sequence(slot)?;
        let (path, origin) = (path.to_owned(), self.session.origin());
        let cache = self.session.cache_mut();
        let (outline, (pieces, inbox)) =
            (cache.outline(sequence), mpsc::sync_channel(QUEUED_PIECES));
        let next = move || inbox.recv().unwrap_or_else(|_| Err(cut_short()));
        let writer = spawn(move || saved::write(&path, &origin, &outline, next))?;
        cache.mark_busy(sequence);
        let snapshot = cache.begin_export(sequence);
        self.hold(slot, Transfer::Exporting { snapshot, unsent: None, pieces, writer });
        Ok(())
    }

    /// The same for [`Self::restore_slot`]. It waits for room in the pool.
    #[doc(hidden)]
    pub fn begin_restore(&mut self, slot: usize, path: &Path) -> Result<()> {
        self.idle_sequence(slot)?;
        let (path, target) = (path.to_owned(), Target::of(&self.session));
        let check = spawn(move || CheckedFile::open(&path, &target))?;
        self.hold(slot, Transfer::Checking(check));
        Ok(())
    }

    /// The saves and restores that have ended, by slot.
    #[doc(hidden)]
    pub fn take_transfers(&mut self) -> Vec<(usize, Result<Saved>)> {
        std::mem::take(&mut self.ended_transfers)
    }

    fn hold(&mut self, slot: usize, transfer: Transfer) {
        self.scheduler.slots_mut()[slot].is_held = true;
        self.transfers.push((slot, transfer));
    }

    /// Moves each transfer on, between two steps. False if all of them wait.
    pub(super) fn advance_transfers(&mut self) -> bool {
        let mut has_moved = false;
        for (slot, transfer) in std::mem::take(&mut self.transfers) {
            let sequence = self.scheduler.slots()[slot].sequence;
            let advanced = transfer.advance(self.session.cache_mut(), sequence);
            let (transfer, moved) =
                advanced.unwrap_or_else(|error| (Transfer::Ended(Err(error)), true));
            has_moved |= moved;
            let Transfer::Ended(outcome) = transfer else {
                self.transfers.push((slot, transfer));
                continue;
            };
            self.scheduler.slots_mut()[slot].is_held = false;
            self.session.cache_mut().retire(sequence);
            let outcome = outcome.inspect_err(|error| self.check_device(error));
            self.ended_transfers.push((slot, outcome));
        }
        has_moved
    }
}
