//! Moving gigabytes between ordinary memory and the card.
//!
//! The card's copies need pinned memory, and one thread fills that at a fraction of their speed. So
//! several threads each pass the bytes through two small pinned buffers. Nothing else is pinned, and
//! so the system can still drop a mapped file's pages.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use kvern_ops::Result;

use super::{Allocation, Context, Event, Pinned, Stream};

const MOST_THREADS: usize = 8;

/// Bytes of the host, with their place on the card: an allocation and an offset.
pub(crate) type Piece<'a, Bytes> = (Bytes, &'a Allocation, usize);

pub(crate) struct Bulk {
    /// Two for each thread.
    buffers: Vec<[Buffer; 2]>,
}

struct Buffer {
    memory: Pinned,
    /// The end of the last copy that uses it.
    idle: Event,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = self.idle.wait();
    }
}

/// What goes through one buffer at once.
struct Load<'a, Bytes> {
    /// End to end in the buffer.
    parts: Vec<Bytes>,
    /// Bytes of the buffer. Parts that are neighbours on the card take one copy.
    copies: Vec<Piece<'a, Range<usize>>>,
}

/// Gathers pieces, none of which is larger than a buffer, into loads.
fn loads<'a, Bytes: AsRef<[u8]>>(
    pieces: impl Iterator<Item = Piece<'a, Bytes>>,
) -> Vec<Load<'a, Bytes>> {
    let mut loads: Vec<Load<Bytes>> = Vec::new();
    let mut used = 0;
    for (bytes, memory, offset) in pieces {
        let len = bytes.as_ref().len();
        if loads.is_empty() || used + len > Pinned::BYTES {
            loads.push(Load { parts: Vec::new(), copies: Vec::new() });
            used = 0;
        }
        let load = loads.last_mut().expect("there is one");
        load.parts.push(bytes);
        match load.copies.last_mut() {
            Some((last, same, start))
                if std::ptr::eq(*same, memory) && *start + last.len() == offset =>
            {
                last.end += len
            }
            _ => load.copies.push((used..used + len, memory, offset)),
        }
        used += len;
    }
    loads
}

impl Bulk {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let buffer = || -> Result<_> {
            Ok(Buffer { memory: Pinned::new(context, Pinned::BYTES)?, idle: Event::new(context)? })
        };
        let buffers = (0..threads).map(|_| Ok([buffer()?, buffer()?]));
        Ok(Self { buffers: buffers.collect::<Result<_>>()? })
    }

    /// Queues the copies. The bytes have been read when it returns.
    pub fn upload<'a>(
        &mut self,
        stream: &Stream,
        pieces: impl Iterator<Item = Piece<'a, &'a [u8]>>,
    ) -> Result<()> {
        let pieces = pieces.flat_map(|(bytes, memory, offset)| {
            let offsets = (offset..).step_by(Pinned::BYTES);
            bytes.chunks(Pinned::BYTES).zip(offsets).map(move |(part, at)| (part, memory, at))
        });
        self.share(loads(pieces), |buffer, load| {
            buffer.idle.wait()?;
            // SAFETY: the buffer's last copy has ended, and it is not filled again before these have.
            let queued = unsafe {
                let mut room = buffer.memory.bytes_mut();
                for part in load.parts {
                    room.split_off_mut(..part.len()).expect("a load fits").copy_from_slice(part);
                }
                let mut copies = load.copies.into_iter();
                copies.try_for_each(|(bytes, to, at)| {
                    stream.upload_pinned(&buffer.memory, bytes, to, at)
                })
            };
            queued.and(stream.signal(&buffer.idle))
        })
    }

    /// Fetches the pieces as they are after all queued work.
    pub fn download<'a>(
        &mut self,
        stream: &Stream,
        pieces: impl Iterator<Item = Piece<'a, &'a mut [u8]>>,
    ) -> Result<()> {
        let pieces = pieces.flat_map(|(bytes, memory, offset)| {
            let offsets = (offset..).step_by(Pinned::BYTES);
            bytes.chunks_mut(Pinned::BYTES).zip(offsets).map(move |(part, at)| (part, memory, at))
        });
        self.share(loads(pieces), |buffer, load| {
            buffer.idle.wait()?;
            // SAFETY: the buffer's last copy has ended, and it is read only once these have.
            unsafe {
                let mut copies = load.copies.into_iter();
                let queued = copies.try_for_each(|(bytes, from, at)| {
                    stream.download_pinned(&buffer.memory, bytes, from, at)
                });
                queued.and(stream.signal(&buffer.idle)).and(buffer.idle.wait())?;
                let mut filled = &*buffer.memory.bytes_mut();
                for part in load.parts {
                    part.copy_from_slice(filled.split_off(..part.len()).expect("a load fits"));
                }
            }
            Ok(())
        })
    }

    /// Spreads loads over the threads.
    fn share<T: Send>(
        &mut self,
        loads: Vec<T>,
        work: impl Fn(&mut Buffer, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let helpers = loads.len().saturating_sub(1);
        let loads = Mutex::new(loads.into_iter());
        let take_some = |buffers: &mut [Buffer; 2]| {
            let next = || loads.lock().unwrap_or_else(PoisonError::into_inner).next();
            let mut numbered = std::iter::from_fn(next).enumerate();
            numbered.try_for_each(|(turn, load)| work(&mut buffers[turn % 2], load))
        };
        let (own, others) = self.buffers.split_first_mut().expect("there is a thread");
        std::thread::scope(|scope| {
            // This thread takes part, so it is no failure if another cannot start.
            let helpers = Vec::from_iter(others.iter_mut().take(helpers).filter_map(|buffers| {
                std::thread::Builder::new().spawn_scoped(scope, || take_some(buffers)).ok()
            }));
            helpers.into_iter().fold(take_some(own), |outcome, helper| {
                outcome.and(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })
        })
    }
}
