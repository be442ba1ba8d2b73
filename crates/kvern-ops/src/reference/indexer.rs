//! Storing an indexer's keys, and choosing blocks by them.

use kvern_formats::{BLOCK_TOKENS, DenseType, PAGE_BLOCKS};

use super::{Step, Table, dot};
use crate::{Indexer, PagePool};

impl Step<'_> {
    pub(super) fn indexer(&mut self, op: &Indexer) {
        let [_, size, budget] = op.shape(self.program);
        let (queries, keys) = (self.load(op.query), self.load(op.key));
        let mut cache = self.state.caches[op.cache.0].lock();
        let [stored, _, _] = cache.regions_mut();
        let mut lists = Table::new();
        for segment in self.batch.segments() {
            let pages = self.batch.pages(segment, PagePool::Full);
            let start = |block: usize| {
                2 * size * (pages[block / PAGE_BLOCKS] as usize * PAGE_BLOCKS + block % PAGE_BLOCKS)
            };
            for (position, token) in (segment.position..).zip(segment.tokens()) {
                let blocks = (position + 1) / BLOCK_TOKENS;
                if (position + 1).is_multiple_of(BLOCK_TOKENS) {
                    let key = Vec::from_iter((0..size).map(|index| op.turned(&keys[token], index)));
                    DenseType::F16.encode(&key, &mut stored[start(blocks - 1)..]);
                }
                let scores = Vec::from_iter((0..blocks).map(|block| {
                    let mut key = vec![0.0; size];
                    DenseType::F16.decode(&stored[start(block)..], &mut key);
                    queries[token].chunks(size).map(|head| dot(head, &key).max(0.0)).sum::<f64>()
                }));
                let mut best = Vec::from_iter(0..blocks);
                best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
                best.truncate(budget);
                best.sort_unstable();
                best.resize(budget, 0);
                lists.push(best.into_iter().map(|block| block as f32).collect());
            }
        }
        drop(cache);
        self.store(op.output, lists);
    }
}
