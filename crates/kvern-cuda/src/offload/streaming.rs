//! Bringing all of a layer's absent experts to the card, for one long step.
//!
//! They come as they are stored, on a stream of their own, and the step's stream makes tiles of them.
//! The host is a layer ahead of the card, so the copies for one layer run beside the last one's work.

use kvern_ops::Result;

use super::Layer;
use crate::driver::{Allocation, Bulk, Event, Stream};
use crate::{Gpu, weights};

pub(super) struct Streaming {
    /// It comes first, so that dropping it waits for the copies before their memory goes.
    copies: Stream,
    bulk: Bulk,
    parts: Vec<Part>,
}

/// The room for one source of any layer.
struct Part {
    stored: Allocation,
    tiles: Allocation,
    /// The end of the copies into `stored`, and of the kernels that read it.
    arrived: Event,
    repacked: Event,
}

impl Streaming {
    /// `sizes` has each part's bytes as stored and as tiles.
    pub fn new(gpu: &Gpu, sizes: &[[usize; 2]]) -> Result<Self> {
        let context = &gpu.context;
        let parts = sizes.iter().map(|&[stored, tiles]| {
            Ok(Part {
                stored: Allocation::new(context, "streamed experts", stored)?,
                tiles: Allocation::new(context, "streamed experts", tiles)?,
                arrived: Event::new(context)?,
                repacked: Event::new(context)?,
            })
        });
        Ok(Self {
            copies: Stream::new(context)?,
            bulk: Bulk::new(context)?,
            parts: parts.collect::<Result<_>>()?,
        })
    }

    pub fn tiles(&self, part: usize) -> u64 {
        self.parts[part].tiles.address()
    }

    /// What is queued on `stream` after this finds the layer's absent experts in [`Self::tiles`].
    pub fn send(&mut self, gpu: &Gpu, stream: &Stream, layer: &Layer) -> Result<()> {
        let absent = layer.residents.absent();
        for ((source, _), part) in layer.parts.iter().zip(&self.parts) {
            assert!(absent.len() * source.expert_bytes() <= part.tiles.bytes());
            let matrices = absent
                .iter()
                .flat_map(|&expert| source.stacks().map(move |it| &it.matrices()[expert as usize]));
            let pieces = matrices.enumerate().map(|(index, matrix)| {
                (&**matrix.data(), &part.stored, index * matrix.data().len())
            });
            self.copies.wait_for(&part.repacked)?;
            self.bulk.upload(&self.copies, pieces)?;
            self.copies.signal(&part.arrived)?;

            // One launch takes all the experts that have the same scales, as nearly all types' do.
            let (mut launches, mut done) = (Vec::new(), 0);
            for run in
                absent.chunk_by(|&a, &b| source.scales(a as usize) == source.scales(b as usize))
            {
                let rows = part.stored.address() + (done * source.stored_expert_bytes()) as u64;
                let tiles = part.tiles.address() + (done * source.expert_bytes()) as u64;
                launches.push(weights::repack(
                    source,
                    run[0] as usize,
                    [run.len(), source.rows()],
                    rows,
                    tiles,
                ));
                done += run.len();
            }
            stream.wait_for(&part.arrived)?;
            for launch in gpu.kernels.ready(&gpu.context, launches)? {
                // SAFETY: the copies have checked the size of what it reads, and the assertion that of
                // what it writes. Both outlive the stream's work.
                unsafe { stream.launch(&launch, false)? };
            }
            stream.signal(&part.repacked)?;
        }
        Ok(())
    }
}
