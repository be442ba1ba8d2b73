//! Cases for the indexer: two sequences that grow over several ragged steps.
//!
//! Queries and keys are small whole numbers, and keys turn by right angles. Every score is then exact
//! on any device and many are equal, so the lists must be the reference's to the last tie.

use kvern_formats::{PAGE_BLOCKS, PAGE_TOKENS, Rope, RopePairing};

use super::check::{Loaded, expect};
use super::{Case, Check};
use crate::random::Random;
use crate::{
    Backend, Batch, CacheShape, Capacity, Indexer, Limits, OpKind, Program, Reference, Region,
    Rows, Span,
};

/// The tokens that each sequence gets in each step.
type Steps = &'static [[usize; 2]];
/// Blocks end in whole pages, in parts of pages and in lone tokens, and are split over steps.
const RAGGED: Steps = &[[134, 2], [1, 1], [1, 1], [5, 9], [1, 0]];
/// More blocks than any kernel has threads.
const DEEP: Steps = &[[4224, 0], [3, 1], [1, 1]];
/// More than any kernel reads in one turn of its loop.
const DEEPEST: Steps = &[[16_896, 0], [3, 1], [1, 1]];
const PAGES: usize = 136;

#[derive(Clone, Copy)]
struct Scenario {
    heads: usize,
    size: usize,
    budget: usize,
    score_room: usize,
    steps: Steps,
}

pub fn cases() -> Vec<Case> {
    let score_room = Indexer::MAX_SCORE_ROOM;
    let base = Scenario { heads: 4, size: 256, budget: 7, score_room, steps: RAGGED };
    let scenarios = [
        (true, base),
        // A pass has room for 11 tokens of two pages.
        (true, Scenario { heads: 5, size: 96, budget: 1, score_room: 22 * PAGE_BLOCKS, ..base }),
        (true, Scenario { heads: 2, size: 32, budget: 512, steps: DEEP, ..base }),
        (false, Scenario { heads: 1, size: 32, budget: 512, steps: DEEPEST, ..base }),
        (false, Scenario { heads: 16, budget: 30, ..base }),
    ];
    let case = |(is_essential, scenario): (bool, Scenario)| {
        let Scenario { heads, size, budget, score_room, steps } = scenario;
        let depth: usize = steps.iter().map(|step| step[0]).sum();
        let name = format!(
            "heads={heads},head_size={size},budget={budget},room={score_room},depth={depth}"
        );
        Case::new(OpKind::Indexer, name, move |backend| scenario.check(backend))
            .essential_if(is_essential)
    };
    scenarios.into_iter().map(case).collect()
}

impl Scenario {
    fn check(&self, backend: &dyn Backend) -> Check {
        let Self { heads, size, budget, .. } = *self;
        let mut program = Program::new(Limits::new(self.steps[0][0] + 6, 1));
        let query = program.add_buffer(Rows::Tokens, heads * size)?;
        let key = program.add_buffer(Rows::Tokens, size)?;
        let output = program.add_buffer(Rows::Tokens, budget)?;
        let cache = program.add_index(size);
        let mut op =
            Indexer::new([query, key], &Rope::new(RopePairing::Halves, Vec::new()), cache, output);
        op.turns = [0.0, 1.0, -1.0, 0.0, 0.0, -1.0].into();
        op.score_room = self.score_room;
        program.push(op)?;

        let capacity = Capacity::new(2 * PAGES, 2);
        let cache_bytes = Region::Keys.bytes(&CacheShape::Index(size), capacity);
        let mut sides =
            [Loaded::new(backend, &program)?, Loaded::new(&Reference::default(), &program)?];
        for loaded in &mut sides {
            loaded.executor.reserve(capacity)?;
            // Stale keys of 30,000 and more would win if they were read.
            loaded.executor.write_cache(cache, Region::Keys, 0, &vec![0x77; cache_bytes])?;
        }
        let mut random = Random::new(size as u64);
        let mut lengths = [0; 2];
        for step in self.steps {
            let mut batch = Batch::default();
            for sequence in (0..2).filter(|&sequence| step[sequence] > 0) {
                let pages =
                    Vec::from_iter((0..PAGES).rev().map(|page| (2 * page + sequence) as u32));
                batch.push(Span::new(
                    &vec![0; step[sequence]],
                    lengths[sequence],
                    sequence,
                    &pages,
                ))?;
                lengths[sequence] += step[sequence];
            }
            let tokens = batch.tokens().len();
            let [queries, keys] = [heads * size, size].map(|width| {
                Vec::from_iter(random.normal(tokens * width, 1.0).into_iter().map(f32::round))
            });
            let [tested, reference] = &mut sides;
            reference.write(query, &queries)?;
            reference.write(key, &keys)?;
            reference.run(&batch)?;
            // So long a step only makes the past, which would take an emulated device minutes.
            if tokens > 2 * PAGE_TOKENS {
                let stored = stored_keys(reference, cache_bytes)?;
                tested.executor.write_cache(cache, Region::Keys, 0, &stored)?;
                reference.poison()?;
                continue;
            }
            tested.write(query, &queries)?;
            tested.write(key, &keys)?;
            tested.run(&batch)?;
            let (actual, expected) =
                (tested.rows(output, &batch)?, reference.rows(output, &batch)?);
            let lists = actual.chunks(budget).zip(expected.chunks(budget));
            for (position, (actual, expected)) in batch.positions().zip(lists) {
                expect(actual == expected, || {
                    format!("position {position} chose {actual:?}, not {expected:?}")
                })?;
            }
            tested.poison()?;
            reference.poison()?;
        }
        // A zero may have either sign.
        let [actual, expected] = sides.each_mut().map(|loaded| stored_keys(loaded, cache_bytes));
        let (actual, expected) = (actual?, expected?);
        let value = |bytes: &[u8; 2]| half::f16::from_le_bytes(*bytes);
        let are_equal =
            actual.as_chunks().0.iter().map(value).eq(expected.as_chunks().0.iter().map(value));
        expect(are_equal, || "the stored keys are not the reference's".into())
    }
}

fn stored_keys(loaded: &mut Loaded, len: usize) -> Check<Vec<u8>> {
    let mut bytes = vec![0; len];
    loaded.executor.read_cache(crate::CacheId(0), Region::Keys, 0, &mut bytes)?;
    Ok(bytes)
}
