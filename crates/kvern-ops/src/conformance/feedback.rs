//! Sealed keys must be rounded with error feedback, away from the directions that queries read.

use kvern_formats::{CacheLayout, CacheType, PAGE_TOKENS, Rope, RopePairing, Side, to_f16};

use super::check::{Loaded, expect, expect_same_bytes};
use super::{Case, Check};
use crate::random::Random;
use crate::{
    Append, Attention, Backend, Batch, Capacity, Limits, OpKind, Program, Reference, Region, Rows,
    Span,
};

const KV_HEADS: usize = 2;
const GROUP: usize = 3;
/// Wider heads may take a block-diagonal metric, and so need not match the reference.
const WIDEST_WHOLE_METRIC: usize = 128;
/// One value that rounds the other way changes the rest of its row.
const DIFFERING_BYTES: f64 = 0.04;

#[derive(Clone, Copy)]
struct Scenario {
    ty: CacheType,
    head_size: usize,
    /// The pairs that RoPE turns.
    pairs: usize,
    /// The tokens of each step. Together they are a sequence's second page.
    steps: &'static [usize],
}

pub fn cases() -> Vec<Case> {
    let scenarios: [(_, _, _, &[usize]); 6] = [
        (CacheType::Kv6, 128, 64, &[PAGE_TOKENS]),
        (CacheType::Kv4, 64, 32, &[PAGE_TOKENS]),
        (CacheType::Kv3, 128, 64, &[PAGE_TOKENS - 1, 1]),
        (CacheType::Kv2, 80, 24, &[PAGE_TOKENS]),
        (CacheType::Kv4, 256, 128, &[5, PAGE_TOKENS - 5]),
        (CacheType::Kv4, 512, 64, &[PAGE_TOKENS]),
    ];
    let case = |(ty, head_size, pairs, steps)| {
        let scenario = Scenario { ty, head_size, pairs, steps };
        let name = format!("k={ty},head_size={head_size},steps={},error_feedback", steps.len());
        Case::new(OpKind::SetRows, name, move |backend| scenario.check(backend))
    };
    scenarios.into_iter().map(case).collect()
}

impl Scenario {
    /// Queries read only a few pairs that RoPE barely turns, and other ones for each KV head.
    fn is_read(&self, kv_head: usize, dimension: usize) -> bool {
        let last = self.pairs - 4 * kv_head;
        dimension < 2 * self.pairs && (last - 4..last).contains(&(dimension % self.pairs))
    }

    /// Seals the page. Returns it, and its `[PAGE_TOKENS, KV_HEADS, head_size]` keys after RoPE.
    fn seal(&self, backend: &dyn Backend, layout: CacheLayout) -> Check<(Vec<u8>, Vec<f32>)> {
        let size = self.head_size;
        let mut program = Program::new(Limits::new(PAGE_TOKENS, 1));
        let mut buffer = |heads: usize| program.add_buffer(Rows::Tokens, heads * size);
        let operands = [buffer(KV_HEADS * GROUP)?, buffer(KV_HEADS)?, buffer(KV_HEADS)?];
        let cache = program.add_cache(layout);
        let frequencies = (0..self.pairs).map(|i| 1e7f64.powf(-(i as f64) / self.pairs as f64));
        let attention = Attention::new(operands, cache, KV_HEADS * GROUP);
        program
            .push(Append::new(attention, Rope::new(RopePairing::Halves, frequencies.collect())))?;
        let mut loaded = Loaded::new(backend, &program)?;
        loaded.executor.reserve(Capacity::new(2, 1))?;

        let (mut random, mut keys, mut position) = (Random::new(0), Vec::new(), PAGE_TOKENS);
        for &tokens in self.steps {
            let mut queries = random.normal(tokens * KV_HEADS * GROUP * size, 1.0);
            for (index, query) in queries.iter_mut().enumerate() {
                if !self.is_read(index / (GROUP * size) % KV_HEADS, index % size) {
                    *query = 0.0;
                }
            }
            loaded.poison()?;
            loaded.write(operands[0], &queries)?;
            for &buffer in &operands[1..] {
                loaded.write(buffer, &random.normal(tokens * KV_HEADS * size, 1.0))?;
            }
            let mut batch = Batch::default();
            batch.push(Span::new(&vec![0; tokens], position, 0, &[1, 0]))?;
            loaded.run(&batch)?;
            keys.extend(loaded.rows(operands[1], &batch)?.iter().map(|&key| to_f16(key).to_f32()));
            position += tokens;
        }
        let mut page = vec![0; layout.page(Side::Key).page_bytes()];
        loaded.executor.read_cache(cache, Region::Keys, 0, &mut page)?;
        Ok((page, keys))
    }

    fn check(&self, backend: &dyn Backend) -> Check {
        let size = self.head_size;
        let layout = CacheLayout::new(self.ty, self.ty, KV_HEADS, size)?;
        let page_layout = layout.page(Side::Key);
        let (actual, _) = self.seal(backend, layout)?;
        let (expected, keys) = self.seal(&Reference::default(), layout)?;
        let mut plain = vec![0; expected.len()];
        for head in 0..KV_HEADS {
            let mut rows = vec![0.0; PAGE_TOKENS * page_layout.stride()];
            let given = keys.chunks(size).skip(head).step_by(KV_HEADS);
            for (row, key) in rows.chunks_mut(page_layout.stride()).zip(given) {
                row[..size].copy_from_slice(key);
            }
            page_layout.seal(&mut plain, head, &rows, 0, None);
        }

        // The squared error in the dimensions that queries read.
        let [error, due, without] = [&actual, &expected, &plain].map(|page| {
            let (mut stored, mut sum) = (vec![0.0; KV_HEADS * size], 0.0);
            for (row, key) in keys.chunks(KV_HEADS * size).enumerate() {
                page_layout.read_row(page, row, &mut stored);
                let read = (0..key.len()).filter(|i| self.is_read(i / size, i % size));
                sum += read.map(|i| (stored[i] - key[i]).powi(2)).sum::<f32>();
            }
            sum
        });
        expect(error < without / 2.0, || {
            format!("queries see an error of {error:.3}, and {without:.3} without feedback")
        })?;
        if size > WIDEST_WHOLE_METRIC {
            return Ok(());
        }
        expect(error < 1.03 * due, || {
            format!("queries see an error of {error:.3}, and {due:.3} in the reference's keys")
        })?;
        expect_same_bytes(&actual, &expected, DIFFERING_BYTES)
    }
}
