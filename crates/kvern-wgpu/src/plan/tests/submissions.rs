//! The launches of Llama-3.1-8B's steps on one of Apple's GPUs.

use kvern_formats::{
    CacheLayout, CacheType, Matrix, Norm, PAGE_TOKENS, Rope, RopePairing, SharedBytes, WeightType,
};
use kvern_ops::{
    Append, Attend, Attention, Batch, GatedProject, Limits, Program, Project, Result, Rows, Span,
};

use super::{APPLE, PORTABLE};
use crate::plan::{Launches, Plan};
use crate::tables::Tables;
use crate::traits::Traits;

const LAYERS: usize = 32;
const WIDTH: usize = 4096;
const KV_WIDTH: usize = 1024;
const HIDDEN: usize = 14_336;
const VOCABULARY: usize = 128_256;
const STEP: usize = 512;

/// With logits for every token, as perplexity wants them.
fn llama() -> Result<Program> {
    let row_bytes = |cols| WeightType::Q4K.row_bytes(cols).unwrap();
    // Nothing reads these, so they take no memory.
    let zeros = SharedBytes::from(vec![0; VOCABULARY * row_bytes(WIDTH)]);
    let matrix = |rows: usize, cols| {
        Matrix::new(WeightType::Q4K, rows, cols, zeros.slice(0..rows * row_bytes(cols)).unwrap())
    };
    let norm = || Norm::new(vec![1.0; WIDTH], 1e-5);
    let mut program = Program::new(Limits::new(STEP, 1));
    let [stream, query, key, value, mixed, hidden, logits] =
        [WIDTH, WIDTH, KV_WIDTH, KV_WIDTH, WIDTH, HIDDEN, VOCABULARY]
            .map(|width| program.add_buffer(Rows::Tokens, width).unwrap());
    for _ in 0..LAYERS {
        let cache = program.add_cache(CacheLayout::new(CacheType::Kv4, CacheType::Kv4, 8, 128)?);
        let attention = Attention::new([query, key, value], cache, 32);
        let narrow = matrix(KV_WIDTH, WIDTH)?;
        let targets = [(matrix(WIDTH, WIDTH)?, query), (narrow.clone(), key), (narrow, value)];
        program.push(Project::new(stream, targets).with_norm(norm()))?;
        let rope = Rope::new(RopePairing::Adjacent, vec![1.0; 64]);
        program.push(Append::new(attention.clone(), rope))?;
        program.push(Attend::new(attention, 1.0, mixed))?;
        program.push(Project::new(mixed, [(matrix(WIDTH, WIDTH)?, stream)]).accumulating())?;
        let wide = matrix(HIDDEN, WIDTH)?;
        program.push(GatedProject::new(stream, wide.clone(), wide, hidden).with_norm(norm()))?;
        program.push(Project::new(hidden, [(matrix(WIDTH, HIDDEN)?, stream)]).accumulating())?;
    }
    program.push(Project::new(stream, [(matrix(VOCABULARY, WIDTH)?, logits)]).with_norm(norm()))?;
    Ok(program)
}

fn launches(depth: usize, tokens: usize) -> Result<Launches> {
    let traits = Traits { binding_bytes: 2 << 30, fragments: Some(APPLE), ..PORTABLE }.like_apple();
    let program = llama()?;
    let plan = Plan::without_weights(&program, program.ops(), traits)?;
    let pages = Vec::from_iter(0..(depth + tokens).div_ceil(PAGE_TOKENS) as u32);
    let mut batch = Batch::default();
    batch.push(Span::new(&vec![0; tokens], depth, 0, &pages))?;
    let (mut tables, mut launches) = (Tables::default(), Launches::new(traits.submission_flops));
    tables.fill(&batch, plan.ropes.iter().map(Some));
    plan.launch(0..program.ops().len(), &tables, &mut launches);
    Ok(launches)
}

#[test]
fn no_submission_passes_250_gflop_at_any_depth() -> Result<()> {
    let weights = LAYERS * WIDTH * (2 * WIDTH + 2 * KV_WIDTH + 3 * HIDDEN) + VOCABULARY * WIDTH;
    for (depth, tokens) in [(0, STEP), (130_560, STEP), (0, 1), (131_071, 1)] {
        let launches = launches(depth, tokens)?;
        let submissions = launches.submissions();
        assert!(submissions.iter().cloned().flatten().eq(0..launches.len()));
        let costs =
            submissions.into_iter().map(|range| launches[range].iter().map(|it| it.flops).sum());
        let costs: Vec<u64> = costs.collect();
        assert!(costs.iter().all(|&cost| cost <= 250_000_000_000), "{depth}: {costs:?}");
        // All the work is counted.
        let least = tokens * (2 * weights + 4 * LAYERS * WIDTH * depth);
        assert!(costs.iter().sum::<u64>() >= least as u64, "{depth}: {costs:?}");
    }
    Ok(())
}

#[test]
fn a_layer_takes_seven_dispatches_for_up_to_four_tokens() -> Result<()> {
    for tokens in 1..=4 {
        let count = launches(1000, tokens)?.iter().filter(|launch| !launch.is_empty()).count();
        // The first product's input is handed over by a dispatch of its own, and the last is the logits.
        assert_eq!(count, 1 + 7 * LAYERS + 1, "{tokens} tokens");
    }
    Ok(())
}
