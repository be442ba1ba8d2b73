//! Bringing an expert to the card for good, one at a time, without holding a step up.
//!
//! A thread copies the expert into pinned memory while the next layers run. The card then takes it
//! at a pause, in which it would be waiting for the CPU anyway.

use std::collections::BTreeMap;
use std::thread::JoinHandle;

use kvern_ops::{Error, Result};

use super::Layer;
use crate::driver::{Allocation, Pinned, Stream};
use crate::{Gpu, weights};

/// The pauses that a copy is given. A fixed number makes a run repeat exactly.
const COPYING_PAUSES: usize = 2;

pub(super) struct Promotions {
    /// `None` while a thread has it.
    pinned: Option<Pinned>,
    /// The expert as it is stored, on the card.
    staging: Allocation,
    coming: Option<Coming>,
}

struct Coming {
    op: usize,
    expert: usize,
    copy: JoinHandle<Pinned>,
    pauses: usize,
}

impl Promotions {
    /// For experts of up to so many bytes.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        Ok(Self {
            pinned: Some(Pinned::new(&gpu.context, bytes)?),
            staging: Allocation::new(&gpu.context, "staging", bytes)?,
            coming: None,
        })
    }

    /// Takes one more step with the expert that is coming, or else starts on one of `op`'s.
    ///
    /// # Safety
    ///
    /// All that an earlier call has queued must have finished.
    pub unsafe fn advance(
        &mut self,
        gpu: &Gpu,
        stream: &Stream,
        layers: &mut BTreeMap<usize, Layer>,
        op: usize,
    ) -> Result<()> {
        let Some(mut coming) = self.coming.take() else {
            let Some(expert) = layers[&op].residents.candidate() else { return Ok(()) };
            let stacks = layers[&op].parts.iter().flat_map(|(source, _)| source.stacks());
            let stored = Vec::from_iter(stacks.map(|it| it.matrices()[expert].data().clone()));
            let Some(mut pinned) = self.pinned.take() else { return Ok(()) };
            let copy = std::thread::Builder::new().spawn(move || {
                // SAFETY: the last copy from it has finished, and no other is queued until this has.
                let mut room = unsafe { pinned.bytes_mut() };
                for bytes in stored {
                    room.split_off_mut(..bytes.len()).expect("it fits").copy_from_slice(&bytes);
                }
                pinned
            });
            let copy = copy
                .map_err(|error| Error::OutOfMemory(format!("a thread cannot start: {error}")))?;
            self.coming = Some(Coming { op, expert, copy, pauses: 0 });
            return Ok(());
        };
        coming.pauses += 1;
        if coming.pauses < COPYING_PAUSES {
            self.coming = Some(coming);
            return Ok(());
        }

        let Coming { op, expert, copy, .. } = coming;
        let pinned =
            self.pinned.insert(copy.join().unwrap_or_else(|it| std::panic::resume_unwind(it)));
        let layer = layers.get_mut(&op).expect("it had the candidate");
        let place = layer.residents.promote(expert);
        let (mut launches, mut end) = (Vec::new(), 0);
        for (source, tiles) in &layer.parts {
            let target = tiles.address() + (place * source.expert_bytes()) as u64;
            let rows = self.staging.address() + end as u64;
            launches.push(weights::repack(source, expert, [1, source.rows()], rows, target));
            end += source.stored_expert_bytes();
        }
        // SAFETY: the pinned memory is filled again only by a later call. The kernels read what has just
        // been copied, and write a resident's place, after all queued work that reads it.
        unsafe {
            stream.upload_pinned(pinned, 0..end, &self.staging, 0)?;
            for launch in gpu.kernels.ready(&gpu.context, launches)? {
                stream.launch(&launch, false)?;
            }
        }
        layer.upload_places(stream)
    }
}
