//! The indexer of sparse attention: storing its keys, scoring blocks, and listing the best.

use std::ops::Range;

use kvern_formats::{BLOCK_TOKENS, DenseType, MAX_HEAD_SIZE, PAGE_BLOCKS};
use kvern_ops::{Batch, Indexer, PagePool, Program, Segment};

use crate::arena::{Arena, Disjoint, Needs};
use crate::isa::{Isa, LaneRows, vectorized};
use crate::team::Team;
use crate::tile::{Ahead, Sums, Table, add_float_product};
use crate::vector::transpose_dense;

/// An item scores this many tokens against this many pages, each of which it expands once.
const ITEM_TOKENS: usize = 16;
const ITEM_PAGES: usize = 16;

/// A page's keys as `[size, PAGE_BLOCKS]`, and their products as `[tokens, heads, PAGE_BLOCKS]`.
fn carve<'a>(arena: &mut Arena<'a>, heads: usize, size: usize) -> [&'a mut [f32]; 2] {
    [arena.take(size * PAGE_BLOCKS), arena.take(ITEM_TOKENS * heads * PAGE_BLOCKS)]
}

pub fn needs(program: &Program, op: &Indexer) -> Needs {
    let [heads, size, _] = op.shape(program);
    Needs {
        shared: op.score_room * size_of::<f32>(),
        each_thread: Arena::measure(|arena| carve(arena, heads, size)),
    }
}

/// The whole blocks up to a token of a segment, by its index in the batch.
fn blocks_at(segment: &Segment, token: usize) -> usize {
    (segment.position + token - segment.first_token + 1) / BLOCK_TOKENS
}

pub fn run<S: Isa>(
    team: &mut Team<'_, S>,
    shared: &mut [u8],
    (program, op): (&Program, &Indexer),
    batch: &Batch,
    [queries, keys, output]: [&mut [f32]; 3],
    stored: &mut [u8],
) {
    let [heads, size, budget] = op.shape(program);
    store_keys(op, batch, keys, size, stored);
    let (simd, page_bytes) = (team.simd, 2 * size * PAGE_BLOCKS);
    let lists = Disjoint::new(output);
    let scores: &mut [f32] = bytemuck::cast_slice_mut(&mut shared[..4 * op.score_room]);
    for segment in batch.segments() {
        let table = batch.pages(segment, PagePool::Full);
        let [stride, pass_tokens] = op.passes(table.len());
        for first in segment.tokens().step_by(pass_tokens) {
            let pass = first..(first + pass_tokens).min(segment.tokens().end);
            let has_choice = blocks_at(segment, pass.end - 1) > budget;
            let parts = table.len().div_ceil(ITEM_PAGES);
            let items = if has_choice { pass.len().div_ceil(ITEM_TOKENS) * parts } else { 0 };
            let rows = Disjoint::new(&mut *scores);
            team.for_each(items, |worker, item| {
                let first_token = first + item / parts * ITEM_TOKENS;
                let tokens = first_token..(first_token + ITEM_TOKENS).min(pass.end);
                let queries = &queries[tokens.start * heads * size..tokens.end * heads * size];
                let [tile, products] = carve(&mut worker.arena(), heads, size);
                let products = &mut products[..tokens.len() * heads * PAGE_BLOCKS];
                let pages = table.iter().enumerate().skip(item % parts * ITEM_PAGES);
                for (index, &page) in pages.take(ITEM_PAGES) {
                    let page = &stored[page as usize * page_bytes..][..page_bytes];
                    multiply(simd, queries, page, tile, products);
                    for (token, products) in
                        tokens.clone().zip(products.chunks(heads * PAGE_BLOCKS))
                    {
                        let start = (token - first) * stride + index * PAGE_BLOCKS;
                        // SAFETY: only this item has this token and this page.
                        add_heads(simd, products, unsafe { rows.part(start, PAGE_BLOCKS) });
                    }
                }
            });
            team.for_each_if(has_choice, pass.len(), |_, index| {
                let scores = &scores[index * stride..][..blocks_at(segment, first + index)];
                // SAFETY: each item takes its own token's list.
                let list = unsafe { lists.part((first + index) * budget, budget) };
                vectorized!(simd, list_best(bytemuck::cast_slice(scores), list));
            });
        }
    }
}

fn store_keys(op: &Indexer, batch: &Batch, keys: &[f32], size: usize, stored: &mut [u8]) {
    let turned = &mut [0.0; MAX_HEAD_SIZE][..size];
    for segment in batch.segments() {
        let first_block = batch.own_page(segment, PagePool::Full) * PAGE_BLOCKS;
        let rows = segment.rows().zip(segment.tokens());
        for (row, token) in rows.filter(|(row, _)| (row + 1).is_multiple_of(BLOCK_TOKENS)) {
            let key = &keys[token * size..][..size];
            turned.iter_mut().enumerate().for_each(|(index, to)| *to = op.turned(key, index));
            let start = 2 * size * (first_block + row / BLOCK_TOKENS);
            DenseType::F16.encode(turned, &mut stored[start..]);
        }
    }
}

/// The `[queries, PAGE_BLOCKS]` products of some queries with a page's keys.
fn multiply<S: Isa>(simd: S, queries: &[f32], page: &[u8], tile: &mut [f32], products: &mut [f32]) {
    let size = tile.len() / PAGE_BLOCKS;
    vectorized!(simd, {
        for first in (0..PAGE_BLOCKS).step_by(S::LANES) {
            let keys = LaneRows::new(simd, &page[first * 2 * size..], 2 * size);
            transpose_dense(simd, DenseType::F16, keys, size, &mut tile[first..], PAGE_BLOCKS);
        }
        products.fill(0.0);
    });
    let rows = queries.len() / size;
    let sums = Sums { values: products, stride: PAGE_BLOCKS, rows, columns: PAGE_BLOCKS };
    let queries = Table { values: queries, stride: size };
    let keys = Table { values: &*tile, stride: PAGE_BLOCKS };
    add_float_product(simd, queries, keys, size, sums, Ahead::NOTHING);
}

/// One token's scores for a page, from its `[heads, PAGE_BLOCKS]` products.
fn add_heads<S: Isa>(simd: S, products: &[f32], scores: &mut [f32]) {
    vectorized!(simd, {
        scores.fill(0.0);
        for products in products.chunks_exact(PAGE_BLOCKS) {
            scores.iter_mut().zip(products).for_each(|(score, product)| *score += product.max(0.0));
        }
    });
}

/// No score is negative, so their bits are in the same order as they are.
#[inline(always)]
fn list_best(scores: &[u32], list: &mut [f32]) {
    if scores.len() <= list.len() {
        list.fill(0.0);
        return list[..scores.len()].iter_mut().zip(0..).for_each(|(to, block)| *to = block as f32);
    }
    // The lowest score that is chosen, found a bit at a time.
    let mut lowest = 0;
    for bit in (0..u32::BITS).rev() {
        let trial = lowest | 1 << bit;
        let reaching: u32 = scores.iter().map(|&score| u32::from(score >= trial)).sum();
        if reaching as usize >= list.len() {
            lowest = trial;
        }
    }
    let mut ties = 0..list.len() - scores.iter().filter(|&&score| score > lowest).count();
    let is_chosen = |score: u32, ties: &mut Range<usize>| {
        score > lowest || (score == lowest && ties.next().is_some())
    };
    let chosen = (0..scores.len()).filter(|&block| is_chosen(scores[block], &mut ties));
    list.iter_mut().zip(chosen).for_each(|(to, block)| *to = block as f32);
}
