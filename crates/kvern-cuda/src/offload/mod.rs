//! Experts that lie in RAM, of which the card holds those that have been used most of late.
//!
//! In a short step the card routes each token, and computes the experts that it holds while the CPU
//! computes the others. In a long one, each layer's absent experts are streamed to the card while it
//! works on the layer before.

mod promotion;
mod residents;
mod streaming;

use std::collections::BTreeMap;

use kvern_formats::Mixture;
use kvern_ops::{Batch, ExpertChoice, Experts, Op, Program, Result};

use self::promotion::Promotions;
use self::residents::Residents;
use self::streaming::Streaming;
use crate::driver::{Allocation, Event, Pinned, Stream};
use crate::source::Source;
use crate::{Gpu, plan, weights};

/// With so many tokens for each expert, a CPU takes about as long to compute it as PCIe to carry it.
const STREAMED_TOKENS_PER_EXPERT: usize = 8;
/// A mixture's sources: those of the down products, and one or two for gate and up.
const MOST_PARTS: usize = 3;

/// The most tokens in a step whose absent experts the CPU computes.
fn most_host_tokens(mixture: &Mixture) -> usize {
    (STREAMED_TOKENS_PER_EXPERT * mixture.experts() / mixture.router.used).max(Batch::FEW_TOKENS)
}

pub(crate) fn is_streamed(mixture: &Mixture, tokens: usize) -> bool {
    tokens > most_host_tokens(mixture)
}

/// What the host does between two stages of a step. An op is named by its index in the program.
#[derive(Clone, Copy)]
pub(crate) enum Pause {
    /// Notes that the tokens' rows and choices are on their way.
    HandOver,
    /// Waits for those, and computes the absent experts.
    Compute { op: usize, tokens: usize },
    /// Sends the absent experts to the card.
    Stream { op: usize },
}

/// In bytes.
#[derive(Default)]
pub(crate) struct Sizes {
    /// Over all layers: the resident experts' tiles, and the tables of places.
    held: usize,
    /// By part, for the largest layer: its absent experts as they are stored, and as tiles.
    streamed: [[usize; 2]; MOST_PARTS],
    /// The largest expert, as it is stored.
    expert: usize,
    /// In the host's memory: a step's choices, its rows, and the CPU's results.
    exchange: [usize; 3],
}

impl Sizes {
    /// For an op with these sources, in steps of up to `tokens`.
    pub fn add(&mut self, op: &Experts, sources: &[Source], tokens: usize) {
        let mixture = &*op.mixture;
        let resident = resident_count(op);
        let absent = if is_streamed(mixture, tokens) { mixture.experts() - resident } else { 0 };
        self.held += 4 * mixture.experts();
        for (source, [stored, tiles]) in sources.iter().zip(&mut self.streamed) {
            self.held += held_bytes(source, resident);
            *stored = (absent * source.stored_expert_bytes()).max(*stored);
            *tiles = (absent * source.expert_bytes()).max(*tiles);
        }
        self.expert = self.expert.max(sources.iter().map(Source::stored_expert_bytes).sum());
        let tokens = tokens.min(most_host_tokens(mixture));
        let rows = 4 * mixture.width();
        let each_token = [size_of::<ExpertChoice>() * mixture.router.used, rows, rows];
        for (size, bytes) in self.exchange.iter_mut().zip(each_token) {
            *size = (tokens * bytes).max(*size);
        }
    }

    pub fn card_bytes(&self) -> usize {
        self.held + self.streamed.as_flattened().iter().sum::<usize>() + self.expert
    }
}

fn resident_count(op: &Experts) -> usize {
    op.offload.as_ref().map_or(0, |offload| offload.resident)
}

/// Kernels read some expert in the place of an absent one, so with none resident there is one of zeros.
fn held_bytes(source: &Source, resident: usize) -> usize {
    resident.max(1) * source.expert_bytes()
}

/// One op's experts.
pub(crate) struct Layer {
    op: Experts,
    /// Each source, with the tiles of its resident experts.
    pub parts: Vec<(Source, Allocation)>,
    /// The card's copy of [`Residents::places`].
    pub places: Allocation,
    residents: Residents,
}

impl Layer {
    fn load(gpu: &Gpu, stream: &Stream, op: &Experts) -> Result<Self> {
        let residents = Residents::new(op.mixture.experts(), resident_count(op));
        let allocate = |bytes| Allocation::new(&gpu.context, "resident experts", bytes);
        let places = allocate(size_of_val(residents.places()))?;
        let parts = plan::routed_sources(op)?.into_iter().map(|source| {
            allocate(held_bytes(&source, residents.count())).map(|tiles| (source, tiles))
        });
        let layer =
            Self { op: op.clone(), parts: parts.collect::<Result<_>>()?, places, residents };
        let mut staging = None;
        let uploaded = layer.parts.iter().try_for_each(|(source, tiles)| {
            stream.clear(tiles, 0)?;
            (0..layer.resident())
                .try_for_each(|it| weights::upload(gpu, stream, source, it, tiles, &mut staging))
        });
        uploaded.and(layer.upload_places(stream)).and(stream.finish())?;
        Ok(layer)
    }

    pub fn resident(&self) -> usize {
        self.residents.count()
    }

    fn upload_places(&self, stream: &Stream) -> Result<()> {
        stream.upload(bytemuck::cast_slice(self.residents.places()), &self.places, 0)
    }
}

/// All of a program's.
pub(crate) struct Offloaded {
    /// By op.
    layers: BTreeMap<usize, Layer>,
    /// As in [`Sizes`], and where kernels find them.
    exchange: [Pinned; 3],
    pub exchange_addresses: [u64; 3],
    handed_over: Event,
    streaming: Streaming,
    promotions: Promotions,
    pub card_bytes: usize,
}

impl Offloaded {
    /// `None` if the card holds all of the program's experts.
    pub fn new(
        gpu: &Gpu,
        stream: &Stream,
        program: &Program,
        sizes: &Sizes,
    ) -> Result<Option<Self>> {
        let mut layers = BTreeMap::new();
        for (index, op) in program.ops().iter().enumerate() {
            if let Op::Experts(op @ Experts { offload: Some(_), .. }) = op {
                layers.insert(index, Layer::load(gpu, stream, op)?);
            }
        }
        if layers.is_empty() {
            return Ok(None);
        }
        let [choices, rows, results] = sizes.exchange.map(|bytes| Pinned::new(&gpu.context, bytes));
        let (choices, rows, results) = (choices?, rows?, results?);
        Ok(Some(Self {
            layers,
            exchange_addresses: [choices.address()?, rows.address()?, results.address()?],
            exchange: [choices, rows, results],
            handed_over: Event::new(&gpu.context)?,
            streaming: Streaming::new(gpu, &sizes.streamed)?,
            promotions: Promotions::new(gpu, sizes.expert)?,
            card_bytes: sizes.card_bytes(),
        }))
    }

    pub fn layer(&self, op: usize) -> Option<&Layer> {
        self.layers.get(&op)
    }

    /// Where a part's absent experts are, once they have been streamed.
    pub fn streamed_tiles(&self, part: usize) -> u64 {
        self.streaming.tiles(part)
    }

    /// # Safety
    ///
    /// The pauses must be those of a planned step, in order, each after its stage has been queued on `stream`.
    pub unsafe fn act(&mut self, pause: Pause, gpu: &Gpu, stream: &Stream) -> Result<()> {
        match pause {
            Pause::HandOver => stream.signal(&self.handed_over),
            Pause::Stream { op } => self.streaming.send(gpu, stream, &self.layers[&op]),
            Pause::Compute { op, tokens } => {
                self.handed_over.wait()?;
                let layer = self.layers.get_mut(&op).expect("the op was planned");
                // SAFETY: the card has written the choices and the rows, and has read the last results
                // before that. What has been queued since touches none of them.
                let [choices, rows, results] =
                    self.exchange.each_mut().map(|it| unsafe { it.bytes_mut() });
                let (used, width) = (layer.op.mixture.router.used, layer.op.mixture.width());
                let choices = bytemuck::cast_slice_mut(
                    &mut choices[..size_of::<ExpertChoice>() * tokens * used],
                );
                let [rows, results] = [rows, results]
                    .map(|it| bytemuck::cast_slice_mut(&mut it[..4 * tokens * width]));
                choices.chunks_mut(used).for_each(|token| layer.residents.record(token));

                // SAFETY: the card has passed all that an earlier pause queued.
                unsafe { self.promotions.advance(gpu, stream, &mut self.layers, op)? };
                let op = &self.layers[&op].op;
                match &op.offload {
                    Some(offload)
                        if choices.iter().any(|it| it.expert != ExpertChoice::ELSEWHERE) =>
                    {
                        offload.host.compute(op, rows, choices, results)?
                    }
                    _ => results.fill(0.0),
                }
                Ok(())
            }
        }
    }
}
