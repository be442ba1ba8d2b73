//! Taking a backend and the reference through a scenario's steps, side by side.

use kvern_formats::{CacheLayout, PAGE_TOKENS, Side};

use super::{Data, Run, Scenario};
use crate::bounds::ROPE_ERROR;
use crate::conformance::Check;
use crate::conformance::check::{Loaded, expect, expect_close};
use crate::random::Random;
use crate::reference::normalise;
use crate::{
    Append, Backend, Batch, BufferId, CacheId, CacheShape, Capacity, Op, PagePool, Reference,
    Region, Span,
};

const SLOTS: [usize; 2] = [2, 0];
/// What recycled pages hold: finite in every type, and never to be read.
pub(super) const STALE: u8 = 0x3b;
const CACHE: CacheId = CacheId(0);

/// Queries, weights and short sums may be rounded to f16.
const FINE_ATTENTION_ERROR: f64 = 5e-3;
/// Over codes of four bits or fewer, queries and weights may be rounded to 8 bits: a third of
/// what such a format itself loses.
const COARSE_ATTENTION_ERROR: f64 = 4e-2;

/// A sequence's page for each index: scattered, descending for a while, and leaving page 0 unused.
pub(super) fn page_table(sequence: usize) -> Vec<u32> {
    let tables: [&[u32]; 2] = [&[4, 2, 1, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16], &[3, 5]];
    tables[sequence].to_vec()
}

/// The same program on the backend under test and on the reference.
pub(super) struct Trial {
    pub tested: Loaded,
    pub reference: Loaded,
    pub shape: CacheShape,
    pub capacity: Capacity,
}

impl Scenario {
    pub(super) fn check(&self, backend: &dyn Backend) -> Check {
        let layout = CacheLayout::new(self.types[0], self.types[1], self.kv_heads, self.head_size)?;
        let program = self.program(layout)?;
        let (tested, reference) =
            (Loaded::new(backend, &program)?, Loaded::new(&Reference::default(), &program)?);
        let shape = program.caches()[CACHE.0].shape;
        let mut trial = Trial { tested, reference, shape, capacity: Capacity::default() };
        let mut random = Random::new(self.head_size as u64);
        let mut lengths = [0; 2];
        // Keys and values as they should be stored: [side][sequence][position, width].
        let mut truth: [[Vec<f32>; 2]; 2] = Default::default();
        for step in self.steps {
            let mut batch = Batch::default();
            for sequence in (0..2).filter(|&sequence| step[sequence] > 0) {
                let (tokens, position) = (&vec![0; step[sequence]], lengths[sequence]);
                let (mut table, span) =
                    (page_table(sequence), Span::new(tokens, position, SLOTS[sequence], &[]));
                batch.push(match self.window {
                    Some(window) => {
                        table[..(position + 1).saturating_sub(window) / PAGE_TOKENS]
                            .fill(Batch::NO_PAGE);
                        span.with_window_pages(&table)
                    }
                    None => Span { pages: &table, ..span },
                })?;
                lengths[sequence] += step[sequence];
            }
            trial.grow(&batch)?;
            let rows =
                self.step(&mut trial, &batch, self.inputs(&mut random, batch.tokens().len()))?;
            for (truth, rows) in truth.iter_mut().zip(rows) {
                let (first, second) = rows.split_at(step[0] * self.kv_heads * self.head_size);
                truth[0].extend(first);
                truth[1].extend(second);
            }
        }
        if self.run == Run::Attend || matches!(self.data, Data::Peaked | Data::Extreme) {
            return Ok(());
        }
        [Side::Key, Side::Value]
            .into_iter()
            .zip(&truth)
            .try_for_each(|(side, truth)| self.check_pages(&mut trial, &layout, side, truth))
    }

    /// Runs and checks one batch. Returns its keys, after RoPE, and its values.
    fn step(
        &self,
        trial: &mut Trial,
        batch: &Batch,
        inputs: [Vec<f32>; 3],
    ) -> Check<[Vec<f32>; 2]> {
        let mut turned = inputs.clone();
        let Op::Append(Append { head_norms, rope, .. }) = &trial.tested.program.ops()[0] else {
            unreachable!()
        };
        for (index, heads) in [self.heads, self.kv_heads].into_iter().enumerate() {
            for (row, position) in
                turned[index].chunks_mut(heads * self.head_size).zip(batch.positions())
            {
                let turns: Vec<_> = rope.turns(position).collect();
                for head in row.chunks_mut(self.head_size) {
                    head_norms.iter().for_each(|norms| normalise(head, &norms[index]));
                    rope.apply(&turns, head);
                }
            }
        }
        let Trial { tested, reference, shape, capacity } = trial;
        let (tested_inputs, reference_inputs) = match self.run {
            Run::Append => (&inputs, &inputs),
            Run::Attend => (&turned, &inputs),
            Run::Both => (&inputs, &turned),
        };
        for (loaded, inputs) in [(&mut *tested, tested_inputs), (&mut *reference, reference_inputs)]
        {
            loaded.poison()?;
            inputs
                .iter()
                .enumerate()
                .try_for_each(|(index, values)| loaded.write(BufferId(index), values))?;
            if let Some(budget) = self.budget {
                loaded.write(BufferId(4), &Self::chosen_blocks(batch, budget))?;
            }
        }
        let copy_cache = |from: &mut Loaded, to: &mut Loaded| -> Check {
            for region in Region::ALL {
                to.executor.write_cache(
                    CACHE,
                    region,
                    0,
                    &region_bytes(from, shape, *capacity, region)?,
                )?;
            }
            Ok(())
        };
        match self.run {
            Run::Append => {
                tested.executor.run(batch, 0..1)?;
                reference.executor.run(batch, 0..1)?;
                for (index, expected) in turned.iter().enumerate() {
                    expect_close(
                        "RoPE",
                        &tested.rows(BufferId(index), batch)?,
                        expected,
                        self.head_size,
                        ROPE_ERROR,
                    )?;
                }
            }
            Run::Attend => {
                reference.run(batch)?;
                copy_cache(reference, tested)?;
                tested.executor.run(batch, 1..2)?;
            }
            Run::Both => {
                tested.run(batch)?;
                copy_cache(tested, reference)?;
                reference.executor.run(batch, 1..2)?;
            }
        }
        if self.run != Run::Append {
            self.check_output(
                &tested.rows(BufferId(3), batch)?,
                &reference.rows(BufferId(3), batch)?,
                batch,
            )?;
        }
        let [_, keys, values] = turned;
        Ok([keys, values])
    }

    fn check_output(&self, actual: &[f32], expected: &[f32], batch: &Batch) -> Check {
        let what = format!("the output of the step from position {}", batch.segments()[0].position);
        if self.data == Data::Extreme {
            let spoiled = if batch.tokens().len() > 2 { self.heads * self.head_size } else { 0 };
            return expect(actual[spoiled..].iter().all(|value| value.is_finite()), || {
                format!("{what} is not finite")
            });
        }
        let is_coarse = self.types.iter().any(|ty| ty.bits() <= 4);
        let bound = if is_coarse { COARSE_ATTENTION_ERROR } else { FINE_ATTENTION_ERROR };
        expect_close(&what, actual, expected, self.heads * self.head_size, bound)
    }
}

impl Trial {
    /// Reserves just what a batch needs, so that caches grow while they hold data.
    fn grow(&mut self, batch: &Batch) -> Check {
        let [pages, window_pages] = PagePool::ALL.map(|pool| {
            let pages = batch.page_tables(pool).iter().filter(|&&page| page != Batch::NO_PAGE);
            pages.max().map_or(0, |&page| page as usize + 1)
        });
        let grown = self.capacity.max(Capacity::new(pages, 3).with_window_pages(window_pages));
        for loaded in [&mut self.tested, &mut self.reference] {
            loaded.executor.reserve(grown)?;
            for region in Region::ALL {
                let (old, new) =
                    (region.bytes(&self.shape, self.capacity), region.bytes(&self.shape, grown));
                loaded.executor.write_cache(CACHE, region, old, &vec![STALE; new - old])?;
            }
        }
        self.capacity = grown;
        Ok(())
    }
}

pub(super) fn region_bytes(
    loaded: &mut Loaded,
    shape: &CacheShape,
    capacity: Capacity,
    region: Region,
) -> Check<Vec<u8>> {
    let mut bytes = vec![0; region.bytes(shape, capacity)];
    loaded.executor.read_cache(CACHE, region, 0, &mut bytes)?;
    Ok(bytes)
}
