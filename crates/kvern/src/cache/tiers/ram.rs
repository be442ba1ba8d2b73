//! The tier in RAM.

use std::collections::{BTreeSet, HashMap};

use super::{Bytes, Key, Rank};

/// An entry's size with its bookkeeping. A model with no attention has pages of no bytes.
fn cost(len: usize) -> u64 {
    len as u64 + 256
}

pub(super) struct Ram {
    limit: u64,
    pub bytes: u64,
    entries: HashMap<Key, (Bytes, Rank)>,
    /// The first is dropped first.
    by_rank: BTreeSet<(Rank, Key)>,
}

impl Ram {
    pub fn new(limit: u64) -> Self {
        Self { limit, bytes: 0, entries: HashMap::new(), by_rank: BTreeSet::new() }
    }

    pub fn get(&self, key: Key) -> Option<Bytes> {
        self.entries.get(&key).map(|(bytes, _)| Bytes::clone(bytes))
    }

    /// Whether a new entry would stay.
    pub fn would_keep(&self, len: usize, rank: Rank) -> bool {
        let outranks = self.by_rank.first().is_some_and(|&(lowest, _)| lowest < rank);
        let others = if outranks { 0 } else { self.bytes };
        others + cost(len) <= self.limit
    }

    pub fn insert(&mut self, key: Key, bytes: Bytes, rank: Rank) {
        self.remove(key);
        self.bytes += cost(bytes.len());
        self.entries.insert(key, (bytes, rank));
        self.by_rank.insert((rank, key));
        while self.bytes > self.limit
            && let Some(&(_, lowest)) = self.by_rank.first()
        {
            self.remove(lowest);
        }
    }

    pub fn set_rank(&mut self, key: Key, rank: Rank) {
        if let Some(bytes) = self.get(key) {
            self.insert(key, bytes, rank);
        }
    }

    pub fn remove(&mut self, key: Key) {
        if let Some((bytes, rank)) = self.entries.remove(&key) {
            self.bytes -= cost(bytes.len());
            self.by_rank.remove(&(rank, key));
        }
    }
}
