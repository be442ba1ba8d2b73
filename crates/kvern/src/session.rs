//! Sequences of tokens over one pool of pages, and the steps that extend them.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{Batch, BufferId, CacheShape, Executor, PagePool, Span};

use crate::error::require;
use crate::forward::Forward;
use crate::options::check_length;
use crate::placement::Split;
use crate::pool::Pool;
use crate::retention::Retention;
use crate::saved::Origin;
use crate::sequence::Sequence;
use crate::step::choose_step;
use crate::{Device, Error, MemoryUse, Model, Placement, Result, SessionOptions, fit};

/// Names a sequence of a [`Session`]. After the sequence is removed, or in another session, it is
/// an error to use it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SequenceId {
    pub(crate) slot: usize,
    /// Unique in the process, since slots are reused.
    serial: u64,
}

/// One sequence's part of a [`Session::step`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Input<'a> {
    /// The sequence to extend.
    pub sequence: SequenceId,
    /// At least one, and no more than [`Session::next_chunk`] allows.
    pub tokens: &'a [u32],
    /// How many of the last tokens give logits.
    pub outputs: usize,
    /// A position that this step passes, at which to pin a checkpoint.
    pub(crate) anchor: Option<usize>,
}

impl<'a> Input<'a> {
    /// Extends `sequence` by `tokens`, of which the last `outputs` give logits.
    pub fn new(sequence: SequenceId, tokens: &'a [u32], outputs: usize) -> Self {
        Self { sequence, tokens, outputs, anchor: None }
    }
}

/// A model that is loaded on a device, with a cache for any number of sequences.
///
/// Only taking a new page of 128 tokens allocates; other steps reuse their memory.
pub struct Session {
    pub(crate) executor: Box<dyn Executor>,
    /// By cache.
    pub(crate) shapes: Vec<CacheShape>,
    pub(crate) origin: Origin,
    placement: Placement,
    op_count: usize,
    cache_ops_end: usize,
    logits_buffer: BufferId,
    pub(crate) vocab_size: usize,
    pub(crate) context: usize,
    pub(crate) step_tokens: usize,
    pub(crate) retention: Retention,
    pub(crate) pool: Pool,
    /// By slot.
    pub(crate) sequences: Vec<Sequence>,
    batch: Batch,
    /// `[outputs, vocabulary]`, of the last step.
    logits: Vec<f32>,
}

impl Session {
    /// Loads a model, with an empty cache and no sequences. One that a discrete GPU has no room for
    /// is refused first, with [`Error::DoesNotFit`].
    pub fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        let context = options.context_for(model)?;
        let options = &choose_step(model, device, options)?;
        let forward = Forward::new(model, options)?;
        let split = Split::new(&forward, device, options)?;
        fit::check(model, device, options, &forward, &split)?;
        let retention = Retention::of(&forward.program, options);
        Ok(Self {
            placement: split.placement(),
            executor: split.load()?,
            shapes: forward.program.caches().iter().map(|cache| cache.shape).collect(),
            origin: Origin::new(model, options),
            op_count: forward.program.ops().len(),
            cache_ops_end: forward.cache_ops_end,
            logits_buffer: forward.logits,
            vocab_size: model.vocab_size,
            context,
            step_tokens: options.step_tokens,
            retention,
            pool: Pool::new(retention.capacity(context)),
            sequences: Vec::new(),
            batch: Batch::default(),
            logits: Vec::new(),
        })
    }

    /// The most tokens that a sequence can hold.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The most tokens in one step, over all sequences.
    pub fn step_tokens(&self) -> usize {
        self.step_tokens
    }

    /// Where the layers, the cache and any exceptional ops went.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// What is allocated now, on the device and the host together.
    pub fn memory(&self) -> MemoryUse {
        self.executor.memory()
    }

    /// Starts an empty sequence.
    pub fn add_sequence(&mut self) -> Result<SequenceId> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let slot = self.pool.take_slot(&mut *self.executor)?;
        self.sequences.resize_with(self.pool.capacity().slots, Sequence::default);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        self.sequences[slot].serial = Some(serial);
        Ok(SequenceId { slot, serial })
    }

    /// Ends a sequence. Its pages stay allocated, for other sequences to take.
    pub fn remove_sequence(&mut self, sequence: SequenceId) -> Result<()> {
        self.rewind(sequence, 0)?;
        self.sequences[sequence.slot] = Sequence::default();
        self.pool.release_slot(sequence.slot);
        Ok(())
    }

    /// The tokens that a sequence holds.
    pub fn tokens(&self, sequence: SequenceId) -> Result<&[u32]> {
        match self.sequences.get(sequence.slot) {
            Some(found) if found.serial == Some(sequence.serial) => Ok(&found.tokens),
            _ => Err(Error::Invalid("the sequence was removed, or is another session's".into())),
        }
    }

    /// The logits of the last step or feed: a row for each output, in the order of the tokens.
    pub fn logits(&self) -> impl ExactSizeIterator<Item = &[f32]> + DoubleEndedIterator {
        self.logits.chunks_exact(self.vocab_size)
    }

    /// Allocates now what a sequence needs in order to hold `length` tokens.
    pub fn reserve(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        self.tokens(sequence)?;
        check_length(length, self.context)?;
        let held = &mut self.sequences[sequence.slot];
        Ok(held.reserve(&self.retention, &mut self.pool, &mut *self.executor, length)?)
    }

    /// How many of a sequence's `waiting` tokens to put in its next step. A chunk that leaves
    /// some waiting ends on a page's boundary where it can, since whole pages are the fastest.
    pub fn next_chunk(&self, sequence: SequenceId, waiting: usize) -> Result<usize> {
        let position = self.tokens(sequence)?.len();
        let end = position.saturating_add(waiting);
        Ok(self.retention.chunk(position..end, None, self.step_tokens))
    }

    /// Extends several sequences in one pass over the weights, and leaves the wanted
    /// [`Self::logits`]. After a failure, every sequence holds what it did before.
    pub fn step(&mut self, inputs: &[Input<'_>]) -> Result<()> {
        self.run(inputs, true)
    }

    /// Extends a sequence by any number of tokens, in as many steps as it takes, and returns the
    /// last one's logits. More than one token is a prompt, which gets a
    /// [checkpoint](SessionOptions::checkpoints) near its end. After a failure, the sequence holds
    /// what it did before, or if several steps were needed, what [`Self::reuse_prefix`] keeps of that.
    pub fn feed(&mut self, sequence: SequenceId, tokens: &[u32]) -> Result<&[f32]> {
        require!(!tokens.is_empty(), "there are no tokens to compute logits for");
        self.extend(sequence, tokens, 1)?;
        Ok(&self.logits)
    }

    /// Shortens a sequence to at most `length` tokens, as if it had never held more. Where that
    /// falls inside a sealed page, or before what a window or a recurrent state remembers, the
    /// tokens from the last page boundary or checkpoint are computed again.
    pub fn truncate(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        let tokens = self.tokens(sequence)?;
        let kept = self.sequences[sequence.slot].exact_prefix(&self.retention, length);
        let again = tokens[kept..length.min(tokens.len())].to_vec();
        self.rewind(sequence, kept)?;
        self.extend(sequence, &again, 0)
    }

    /// Keeps what a sequence can reuse of a new prompt, and returns how many tokens that is.
    /// The rest are for [`Self::feed`], and include the last, whose logits are not stored.
    pub fn reuse_prefix(&mut self, sequence: SequenceId, prompt: &[u32]) -> Result<usize> {
        check_length(prompt.len(), self.context)?;
        self.tokens(sequence)?;
        self.rewind(sequence, self.sequences[sequence.slot].reusable(&self.retention, prompt))
    }

    pub(crate) fn check_vocabulary(&self, tokens: &[u32]) -> Result<()> {
        let size = self.vocab_size;
        for &token in tokens {
            require!((token as usize) < size, "token {token} is not among the model's {size}");
        }
        Ok(())
    }

    pub(crate) fn rewind(&mut self, sequence: SequenceId, length: usize) -> Result<usize> {
        self.tokens(sequence)?;
        Ok(self.sequences[sequence.slot].rewind(&self.retention, &mut self.pool, length))
    }

    fn extend(&mut self, sequence: SequenceId, mut tokens: &[u32], outputs: usize) -> Result<()> {
        let start = self.tokens(sequence)?.len();
        self.check_vocabulary(tokens)?;
        // One growth for the whole prompt, which also fails before any of the work is done.
        let end = start + tokens.len();
        self.reserve(sequence, end)?;
        let mut anchor = self.retention.prompt_anchor(start..end);
        while !tokens.is_empty() {
            let count = self.retention.chunk(end - tokens.len()..end, anchor, self.step_tokens);
            let (chunk, rest) = tokens.split_at(count);
            let is_last = rest.is_empty();
            let mut input = Input::new(sequence, chunk, if is_last { outputs } else { 0 });
            input.anchor = anchor.take_if(|anchor| *anchor < end - rest.len());
            // A GPU works on one chunk while the next is prepared, so a failure can be that of an
            // earlier chunk.
            if let Err(error) = self.run(&[input], is_last) {
                self.rewind(sequence, start)?;
                return Err(error);
            }
            tokens = rest;
        }
        Ok(())
    }

    fn run(&mut self, inputs: &[Input<'_>], wait: bool) -> Result<()> {
        require!(!inputs.is_empty(), "a step needs at least one sequence");
        self.batch.clear();
        if self.retention.has_state {
            self.pool.ensure_free_states(&mut *self.executor, inputs.len())?;
        }
        for (index, &Input { sequence, tokens, outputs, .. }) in inputs.iter().enumerate() {
            let (position, slot) = (self.tokens(sequence)?.len(), sequence.slot);
            let (end, most) = (position + tokens.len(), self.step_tokens);
            require!(tokens.len() <= most, "{} tokens do not fit a step of {most}", tokens.len());
            self.reserve(sequence, end)?;
            let Sequence { pages, window_pages, state, .. } = &mut self.sequences[slot];
            if self.retention.window.is_some() {
                let count = end.div_ceil(PAGE_TOKENS);
                self.pool.extend_table(
                    &mut *self.executor,
                    PagePool::Window,
                    window_pages,
                    count,
                )?;
            }
            let mut span = Span::new(tokens, position, slot, pages).with_window_pages(window_pages);
            span.states = self.pool.free_state(index).map(|to| (*state, to));
            self.batch.push(span.with_outputs(outputs))?;
        }
        self.compute(wait).inspect_err(|_| self.logits.clear())?;

        for _ in self.batch.recurrences() {
            self.pool.take_state();
        }
        for (index, input) in inputs.iter().enumerate() {
            let state = self.batch.recurrences().get(index).map(|span| span.to);
            let sequence = &mut self.sequences[input.sequence.slot];
            sequence.advance(&self.retention, &mut self.pool, input.tokens, state, input.anchor);
        }
        Ok(())
    }

    fn compute(&mut self, wait: bool) -> Result<()> {
        let outputs = self.batch.outputs().len();
        if outputs == 0 {
            self.logits.clear();
            self.executor.run(&self.batch, 0..self.cache_ops_end)?;
            return if wait { Ok(self.executor.finish()?) } else { Ok(()) };
        }
        self.executor.run(&self.batch, 0..self.op_count)?;
        self.logits.resize(outputs * self.vocab_size, 0.0);
        self.executor.read(self.logits_buffer, bytemuck::cast_slice_mut(&mut self.logits))?;
        // A fold vectorises, where `all` would stop early and so would not.
        let is_finite = self.logits.iter().fold(true, |all, logit| all & logit.is_finite());
        if is_finite { Ok(()) } else { Err(Error::NonFiniteLogits) }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("context", &self.context)
            .field("placement", &self.placement)
            .finish_non_exhaustive()
    }
}
