//! Cases for the paged cache: two sequences that grow over several ragged steps.

use kvern_formats::{
    CacheLayout, CacheType, Encoding, PAGE_TOKENS, Rope, RopePairing, SINK_TOKENS, Side,
};

use super::check::{Loaded, distance, expect, expect_close, length};
use super::{Case, Check};
use crate::random::Random;
use crate::reference::normalise;
use crate::{
    Append, Attend, Attention, Backend, Batch, BufferId, CacheId, CacheShape, Capacity, Limits, Op,
    OpKind, PagePool, Program, Reference, Region, Rows, Span,
};

/// The tokens that each sequence gets in each step. Between them they make whole pages, fill a
/// page in parts, split the sinks over steps, and decode on a page's first and last rows.
const STEPS: &[[usize; 2]] = &[[259, 2], [1, 1], [5, 124], [0, 1], [1, 1]];
/// Enough to seal a page each way, for the sweeps over shapes.
const SHORT_STEPS: &[[usize; 2]] = &[[131, 3], [0, 125], [1, 1]];
/// Enough pages for decoding to be split and merged.
const DEEP_STEPS: &[[usize; 2]] =
    &[[384, 0], [384, 0], [384, 0], [384, 0], [140, 0], [1, 1], [2, 0]];
const SLOTS: [usize; 2] = [2, 0];
/// What recycled pages hold: finite in every type, and never to be read.
const STALE: u8 = 0x3b;
const CACHE: CacheId = CacheId(0);

/// Turning by f32 factors, perhaps with a fused multiply-add.
const ROPE_ERROR: f64 = 1e-6;
/// Queries, weights and short sums may be rounded to f16.
const FINE_ATTENTION_ERROR: f64 = 5e-3;
/// Over codes of four bits or fewer, queries and weights may be rounded to 8 bits: a third of
/// what such a format itself loses.
const COARSE_ATTENTION_ERROR: f64 = 4e-2;

/// What a type may lose of normal values: about 1.5 times the Lloyd-Max figure, which leaves room
/// for padded blocks, and for error feedback moving error to where queries do not look.
fn allowed_loss(ty: CacheType) -> f64 {
    match (ty, ty.bits()) {
        (CacheType::F32, _) => ROPE_ERROR,
        (CacheType::F16, _) => 4e-4,
        (CacheType::BF16, _) => 3e-3,
        (_, 8) => 0.008,
        (_, 4) => 0.17,
        (_, 3) => 0.29,
        _ => 0.52,
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Run {
    /// The backend stores, and its pages are compared with the reference's.
    Append,
    /// The backend attends over pages that the reference wrote.
    Attend,
    /// The backend stores and attends in one go, and the reference attends over those pages.
    Both,
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Data {
    Normal,
    /// Every key has the same vector of length 600 added, as a key bias does.
    Offset,
    /// One key draws most of the weight, and the rest falls evenly on values that are alike.
    Peaked,
    /// Some rows are zero, huge or not finite. The output must only be finite, apart from that of
    /// a prefill's first token, whose query is not.
    Extreme,
}

#[derive(Clone, Copy)]
struct Scenario {
    types: [CacheType; 2],
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    steps: &'static [[usize; 2]],
    run: Run,
    data: Data,
    window: Option<usize>,
    has_head_norms: bool,
}

pub fn cases() -> Vec<Case> {
    let mut scenarios = Vec::new();
    let base = Scenario {
        types: [CacheType::F16; 2],
        heads: 9,
        kv_heads: 3,
        head_size: 64,
        steps: STEPS,
        run: Run::Both,
        data: Data::Normal,
        window: None,
        has_head_norms: false,
    };
    let short = Scenario { steps: SHORT_STEPS, ..base };
    for (index, &ty) in CacheType::ALL.iter().enumerate() {
        let types = [ty; 2];
        scenarios.extend([Run::Append, Run::Attend].map(|run| Scenario { types, run, ..base }));
        for (heads, kv_heads, head_size) in
            [(6, 3, 80), (2, 2, 96), (8, 2, 128), (4, 2, 256), (2, 1, 512)]
        {
            scenarios.push(Scenario { types, heads, kv_heads, head_size, ..short });
        }
        scenarios.extend([Data::Peaked, Data::Extreme].map(|data| Scenario {
            types,
            data,
            ..short
        }));
        // Each type meets one of another family on either side.
        let other = CacheType::ALL[(index + 5) % CacheType::ALL.len()];
        scenarios.push(Scenario { types: [ty, other], ..short });
        scenarios.push(Scenario { types, window: Some(100), ..base });
        if matches!(ty, CacheType::F16 | CacheType::Kv4 | CacheType::Tbq4K) {
            // Windows that hide some of the sinks, lie inside a page, and span several.
            for window in [1, 128, 130, 258] {
                scenarios.push(Scenario { types, window: Some(window), ..base });
            }
            let gemma = Scenario {
                types,
                heads: 4,
                kv_heads: 2,
                head_size: 256,
                has_head_norms: true,
                ..short
            };
            scenarios.push(Scenario {
                window: Some(1100),
                steps: DEEP_STEPS,
                heads: 2,
                kv_heads: 1,
                ..gemma
            });
            scenarios.push(Scenario { run: Run::Append, ..gemma });
            scenarios.push(Scenario { run: Run::Append, head_size: 96, ..gemma });
        }
        if ty.is_sealed() {
            scenarios.push(Scenario { types, data: Data::Offset, ..short });
        }
        if matches!(ty, CacheType::F16 | CacheType::Kv4 | CacheType::Tbq3_0) {
            scenarios.push(Scenario { types, heads: 2, kv_heads: 1, steps: DEEP_STEPS, ..base });
            scenarios.push(Scenario { types, heads: 7, kv_heads: 1, head_size: 100, ..short });
            scenarios.push(Scenario { types, heads: 40, kv_heads: 2, head_size: 16, ..short });
        }
    }
    let pairs = [
        [CacheType::Kv4, CacheType::Kv3],
        [CacheType::Kv4, CacheType::F16],
        [CacheType::Q8_0, CacheType::Q4_0],
    ];
    scenarios.extend(pairs.map(|types| Scenario { types, ..short }));

    let case = |scenario: Scenario| {
        let Scenario { types: [key, value], heads, kv_heads, head_size, steps, run, data, .. } =
            scenario;
        let depth: usize = steps.iter().map(|step| step[0]).sum();
        let mut name = format!(
            "k={key},v={value},heads={heads},kv_heads={kv_heads},head_size={head_size},depth={depth},run={run:?},data={data:?}"
        );
        name.extend(scenario.window.map(|window| format!(",window={window}")));
        name.extend(scenario.has_head_norms.then_some(",head_norms=true"));
        let op = if run == Run::Append { OpKind::SetRows } else { OpKind::Attention };
        Case::new(op, name, move |backend| scenario.check(backend))
    };
    scenarios.into_iter().map(case).collect()
}

/// A sequence's page for each index: scattered, descending for a while, and leaving page 0 unused.
fn page_table(sequence: usize) -> Vec<u32> {
    let tables: [&[u32]; 2] = [&[4, 2, 1, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16], &[3, 5]];
    tables[sequence].to_vec()
}

/// The same program on the backend under test and on the reference.
struct Trial {
    tested: Loaded,
    reference: Loaded,
    shape: CacheShape,
    capacity: Capacity,
}

impl Scenario {
    fn program(&self, layout: CacheLayout) -> Check<Program> {
        let mut program = Program::new(Limits::new(400, 1));
        let mut buffer = |heads: usize| program.add_buffer(Rows::Tokens, heads * self.head_size);
        let operands = [buffer(self.heads)?, buffer(self.kv_heads)?, buffer(self.kv_heads)?];
        let output = buffer(self.heads)?;
        let cache = match self.window {
            Some(window) => program.add_window_cache(layout, window),
            None => program.add_cache(layout),
        };
        let attention = Attention::new(operands, cache, self.heads);
        // One shape turns only part of each head. A bias lives in dimensions that barely turn.
        let pairs = if self.head_size == 96 { 24 } else { self.head_size / 2 };
        let speed = if matches!(self.data, Data::Offset | Data::Peaked) { 0.0 } else { 1.0 };
        let frequencies =
            (0..pairs).map(|i| speed * 1e4f64.powf(-(i as f64) / pairs as f64)).collect();
        let pairing = if self.head_size.is_multiple_of(64) {
            RopePairing::Adjacent
        } else {
            RopePairing::Halves
        };
        let norms = [1, 2].map(|seed| Random::new(seed).norm(self.head_size));
        let append = Append::new(attention.clone(), Rope::new(pairing, frequencies));
        program.push(append.with_head_norms(self.has_head_norms.then_some(norms)))?;
        program.push(Attend::new(attention, (self.head_size as f32).sqrt().recip(), output))?;
        Ok(program)
    }

    /// Queries, keys and values for a step. Each has a mean, as real ones do.
    fn inputs(&self, random: &mut Random, tokens: usize) -> [Vec<f32>; 3] {
        let key_offset =
            if self.data == Data::Offset { 600.0 / (self.head_size as f32).sqrt() } else { 0.5 };
        let shapes =
            [(self.heads, 1.5, 0.7), (self.kv_heads, 1.0, key_offset), (self.kv_heads, 2.0, 1.0)];
        let mut inputs = shapes.map(|(heads, deviation, offset)| {
            let mean =
                Random::new(heads as u64 + deviation as u64).normal(heads * self.head_size, offset);
            let noise = random.normal(tokens * mean.len(), deviation);
            noise
                .iter()
                .zip(mean.iter().cycle())
                .map(|(noise, mean)| noise + mean)
                .collect::<Vec<_>>()
        });
        if self.data == Data::Peaked {
            // Token 9 scores 5.6 above the others, whose weights are then under half a byte's step.
            let [queries, keys, values] = &mut inputs;
            let (width, peak) =
                (self.kv_heads * self.head_size, 5.6 / (self.head_size as f32).sqrt());
            queries.fill(1.0);
            keys.iter_mut()
                .enumerate()
                .for_each(|(i, key)| *key = if i / width == 9 { peak } else { *key / 100.0 });
            let common = Random::new(0).normal(width, 10.0);
            values
                .iter_mut()
                .zip(common.iter().cycle())
                .for_each(|(value, common)| *value += common);
        }
        if self.data == Data::Extreme {
            if tokens > 2 {
                inputs[0][3] = f32::NAN;
            }
            for values in &mut inputs[1..] {
                let mut rows = values.chunks_mut(self.kv_heads * self.head_size).step_by(9);
                for (extreme, row) in
                    [-125_000.0, f32::NAN, f32::INFINITY].into_iter().zip(&mut rows)
                {
                    row[7] = extreme;
                }
                rows.for_each(|row| row.fill(0.0));
            }
        }
        inputs
    }

    fn check(&self, backend: &dyn Backend) -> Check {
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

    /// Decodes what the backend stored, with the formats' own scalar code.
    fn check_pages(
        &self,
        trial: &mut Trial,
        layout: &CacheLayout,
        side: Side,
        truth: &[Vec<f32>; 2],
    ) -> Check {
        let Trial { tested, reference, shape, capacity } = trial;
        let (page_layout, width) = (layout.page(side), self.kv_heads * self.head_size);
        let (ty, page_bytes) = (page_layout.ty(), page_layout.page_bytes());
        let region = if side == Side::Key { Region::Keys } else { Region::Values };
        let pages = region_bytes(tested, shape, *capacity, region)?;
        let reference_pages = region_bytes(reference, shape, *capacity, region)?;
        let slots = region_bytes(tested, shape, *capacity, Region::Slots)?;
        let mut unused =
            pages[..page_bytes].iter().chain(&slots[layout.slot_bytes()..2 * layout.slot_bytes()]);
        expect(unused.all(|&byte| byte == STALE), || {
            "a page or slot of no sequence was written".into()
        })?;

        let (mut actual, mut expected, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for (sequence, truth) in truth.iter().enumerate() {
            let (table, len) = (page_table(sequence), truth.len() / width);
            let paged = if ty.is_sealed() { SINK_TOKENS..len - len % PAGE_TOKENS } else { 0..len };
            for position in paged {
                let start = table[position / PAGE_TOKENS] as usize * page_bytes;
                for (pages, decoded) in [(&pages, &mut actual), (&reference_pages, &mut expected)] {
                    let mut row = vec![0.0; width];
                    page_layout.read_row(&pages[start..], position % PAGE_TOKENS, &mut row);
                    decoded.extend(row);
                }
                wanted.extend(&truth[position * width..][..width]);
            }
        }
        // The offset keys have unit variance around their offset, which must cost nothing.
        let has_offset = self.data == Data::Offset && side == Side::Key;
        let size = if has_offset { (wanted.len() as f64).sqrt() } else { length(&wanted) };
        let (loss, allowed) = (distance(&actual, &wanted) / size, allowed_loss(ty));
        expect(loss <= allowed, || {
            format!("{side:?}s lose {loss:.2e}, and {ty} may lose {allowed:.1e}")
        })?;

        let (difference, due) =
            (distance(&actual, &expected) / size, distance(&expected, &wanted) / size);
        match ty.encoding() {
            _ if self.run != Run::Append => Ok(()),
            // Error feedback is the encoder's choice. Without it the plain loss is no higher.
            Encoding::Sealed(_) => expect(loss <= 1.03 * due, || {
                format!("{side:?}s lose {loss:.3}, and the reference's {due:.3}")
            }),
            _ => expect(difference <= 0.1 * allowed.max(1e-5), || {
                format!("{side:?}s are {difference:.2e} from the reference's")
            }),
        }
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

fn region_bytes(
    loaded: &mut Loaded,
    shape: &CacheShape,
    capacity: Capacity,
    region: Region,
) -> Check<Vec<u8>> {
    let mut bytes = vec![0; region.bytes(shape, capacity)];
    loaded.executor.read_cache(CACHE, region, 0, &mut bytes)?;
    Ok(bytes)
}
