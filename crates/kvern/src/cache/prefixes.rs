//! The full pages that sequences have computed, as a tree over their tokens.
//!
//! The tree is one more holder of those pages, so they outlast their sequence, and any sequence with
//! the same prefix can read them in place. A full page is never written again.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::SystemTime;

use kvern_formats::PAGE_TOKENS;
use kvern_ops::{Batch, PagePool};

use super::pool::Pool;
use super::retention::Retention;
use super::sequence::{Checkpoint, Sequence, seen_pages};
use super::tiers::{Entry, Key, Rank};

type NodeId = u64;
/// The parent of the first pages.
const ROOT: NodeId = 0;

/// One page's tokens, after those of its ancestors.
struct Node {
    parent: NodeId,
    tokens: [u32; PAGE_TOKENS],
    children: usize,
    /// `None` where no layer keeps every position.
    page: Option<u32>,
    /// Of a first page, the rows that a sequence needs in its own slot.
    sinks: Vec<u8>,
    checkpoint: Option<NodeCheckpoint>,
    last_used: u64,
    /// Its name in the tiers, how it ranks there, and whether it has been offered to the disk.
    key: Key,
    rank: Rank,
    is_offered: bool,
}

impl Node {
    fn entry(&self) -> (Entry, Rank) {
        let sinks = self.sinks.clone();
        (Entry { key: self.key, page: self.page, sinks, ..Entry::default() }, self.rank)
    }

    fn checkpoint_entry(&self) -> Option<(Entry, Rank)> {
        let NodeCheckpoint { window_pages, state, .. } = self.checkpoint.as_ref()?;
        let (key, window_pages) = (self.key.checkpoint(), window_pages.clone());
        Some((Entry { key, window_pages, state: *state, ..Entry::default() }, self.rank))
    }
}

/// What windowed and recurrent layers need in order to go on from the end of a node.
struct NodeCheckpoint {
    /// The last entries of the window's page table.
    window_pages: Vec<u32>,
    state: Option<usize>,
    last_used: u64,
}

impl NodeCheckpoint {
    fn share(&self, pool: &mut Pool) {
        pool.share_pages(PagePool::Window, &self.window_pages);
        self.state.into_iter().for_each(|state| pool.share_state(state));
    }
}

/// What the tree has of a prompt.
pub(crate) struct Match {
    /// The nodes that a sequence can go on from.
    path: Vec<NodeId>,
    /// The tokens in all the pages that match, which is more where a checkpoint is lacking.
    pub common: usize,
}

impl Match {
    pub fn tokens(&self) -> usize {
        self.path.len() * PAGE_TOKENS
    }
}

#[derive(Default)]
pub(super) struct PrefixTree {
    nodes: HashMap<NodeId, Node>,
    by_parent: HashMap<(NodeId, [u32; PAGE_TOKENS]), NodeId>,
    /// The nodes with no children, and those with a checkpoint, by when that was last used.
    leaves: BTreeSet<(u64, NodeId)>,
    checkpoints: BTreeSet<(u64, NodeId)>,
    max_nodes: usize,
    max_checkpoints: usize,
    /// Counts events. It gives the times of use, and the ids.
    clock: u64,
    /// Where there are tiers, the key that first pages follow.
    pub root: Option<Key>,
    /// What has then left the tree, and is not stored yet. Its bytes are still in the pool.
    pub departures: Vec<(Entry, Rank)>,
    /// The nodes that wait for the disk, and whether it is their checkpoint that does.
    unwritten: VecDeque<(NodeId, bool)>,
}

impl PrefixTree {
    pub fn set_limits(&mut self, nodes: usize, checkpoints: usize) {
        self.max_nodes = nodes;
        self.max_checkpoints = checkpoints;
    }

    pub fn is_enabled(&self) -> bool {
        self.max_nodes > 0
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn walk(&self, tokens: &[u32]) -> Vec<NodeId> {
        let descend = |node: &mut NodeId, page: &[u32; PAGE_TOKENS]| {
            *node = *self.by_parent.get(&(*node, *page))?;
            Some(*node)
        };
        tokens.as_chunks().0.iter().scan(ROOT, descend).collect()
    }

    pub fn find(&self, tokens: &[u32], needs_checkpoint: bool) -> Match {
        let mut path = self.walk(tokens);
        let common = path.len() * PAGE_TOKENS;
        if needs_checkpoint {
            let last = path.iter().rposition(|id| self.nodes[id].checkpoint.is_some());
            path.truncate(last.map_or(0, |index| index + 1));
        }
        Match { path, common }
    }

    pub fn has_first_page(&self, tokens: &[u32]) -> bool {
        tokens.first_chunk().is_some_and(|page| self.by_parent.contains_key(&(ROOT, *page)))
    }

    /// Its tokens and its sinks.
    pub fn first_page(&self, found: &Match) -> Option<(&[u32], &[u8])> {
        let node = &self.nodes[found.path.first()?];
        Some((&node.tokens, &node.sinks))
    }

    pub fn pages(&self, found: &Match) -> impl Iterator<Item = u32> {
        found.path.iter().filter_map(|id| self.nodes[id].page)
    }

    /// Of all the pages that match, whether or not a sequence could go on from them.
    pub fn pages_and_sinks(&self, tokens: &[u32]) -> (Vec<u32>, Vec<u8>) {
        let found = self.find(tokens, false);
        let sinks = self.first_page(&found).map(|(_, sinks)| sinks.to_vec());
        (self.pages(&found).collect(), sinks.unwrap_or_default())
    }

    /// Queues the pages and checkpoints of these tokens for the disk, and returns the keys and ranks of them all.
    pub fn queue_unwritten(&mut self, tokens: &[u32]) -> Vec<(Key, Rank)> {
        let mut all = Vec::new();
        for id in self.walk(tokens) {
            let node = self.nodes.get_mut(&id).expect("it is on the path");
            all.push((node.key, node.rank));
            if !std::mem::replace(&mut node.is_offered, true) {
                self.unwritten.push_back((id, false));
            }
            if node.checkpoint.is_some() {
                all.push((node.key.checkpoint(), node.rank));
                self.unwritten.push_back((id, true));
            }
        }
        all
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub fn next_unwritten(&mut self) -> Option<(Entry, Rank)> {
        std::iter::from_fn(|| self.unwritten.pop_front()).find_map(|(id, is_checkpoint)| {
            let node = self.nodes.get(&id)?;
            if is_checkpoint { node.checkpoint_entry() } else { Some(node.entry()) }
        })
    }

    /// Makes an empty sequence one more holder of what was found.
    pub fn share_with(
        &mut self,
        sequence: &mut Sequence,
        found: &Match,
        retention: &Retention,
        pool: &mut Pool,
    ) {
        let Some(&last) = found.path.last() else { return };
        let position = found.tokens();
        sequence.tokens.extend(found.path.iter().flat_map(|id| self.nodes[id].tokens));
        sequence.pages.extend(self.pages(found));
        pool.share_pages(PagePool::Full, &sequence.pages);
        sequence.shared = position;
        if let Some(checkpoint) = &self.nodes[&last].checkpoint {
            checkpoint.share(pool);
            let passed = retention.window.map_or(0, |window| seen_pages(position, window).start);
            sequence.window_pages.resize(passed, Batch::NO_PAGE);
            sequence.window_pages.extend(&checkpoint.window_pages);
            sequence.state = checkpoint.state;
            sequence.checkpoints.push(Checkpoint {
                position,
                state: checkpoint.state,
                is_pinned: true,
            });
        }
        self.touch(&found.path);
        self.touch_checkpoint(last);
    }

    /// Adds a sequence's full pages and its pinned checkpoints, or `with_all` of them. The sinks are
    /// needed only if the first page is new.
    pub fn insert(
        &mut self,
        sequence: &Sequence,
        mut sinks: Vec<u8>,
        with_all: bool,
        retention: &Retention,
        pool: &mut Pool,
    ) {
        let mut path = self.walk(&sequence.tokens);
        for (index, &tokens) in sequence.tokens.as_chunks().0.iter().enumerate().skip(path.len()) {
            let page = sequence.pages.get(index).copied();
            pool.share_pages(PagePool::Full, page.as_slice());
            let parent = path.last().copied().unwrap_or(ROOT);
            path.push(self.add_leaf(parent, tokens, page, std::mem::take(&mut sinks)));
        }
        self.touch(&path);
        for kept in sequence.checkpoints.iter().filter(|kept| with_all || kept.is_pinned) {
            let id = path[kept.position / PAGE_TOKENS - 1];
            self.node(id).checkpoint.get_or_insert_with(|| {
                let seen = retention.window.map_or(0..0, |size| seen_pages(kept.position, size));
                let window_pages = sequence.window_pages[seen].to_vec();
                let checkpoint = NodeCheckpoint { window_pages, state: kept.state, last_used: 0 };
                checkpoint.share(pool);
                checkpoint
            });
            self.touch_checkpoint(id);
        }
        self.trim(pool);
    }

    /// Of the leaves whose page is `wanted`, the least recently used: when that was, and which.
    pub fn oldest_leaf(&self, wanted: impl Fn(u32) -> bool) -> Option<(u64, NodeId)> {
        self.leaves.iter().copied().find(|(_, id)| self.nodes[id].page.is_none_or(&wanted))
    }

    pub fn remove(&mut self, pool: &mut Pool, leaf: NodeId) {
        self.remove_checkpoint(pool, leaf);
        let node = self.nodes.remove(&leaf).expect("the leaf is in the tree");
        self.departures.extend(self.root.map(|_| node.entry()));
        self.by_parent.remove(&(node.parent, node.tokens));
        self.leaves.remove(&(node.last_used, leaf));
        if let Some(parent) = self.nodes.get_mut(&node.parent) {
            parent.children -= 1;
            if parent.children == 0 {
                self.leaves.insert((parent.last_used, node.parent));
            }
        }
        pool.release_pages(PagePool::Full, node.page.into_iter());
    }

    /// Removes the pages of these tokens, back to where another text branches off. They are no departures,
    /// and it returns the keys that they could have in the tiers.
    pub fn remove_branch(&mut self, tokens: &[u32], pool: &mut Pool) -> Vec<Key> {
        let mut keys = Vec::new();
        for id in self.walk(tokens).into_iter().rev() {
            let Node { children, key, .. } = self.nodes[&id];
            if children == 0 {
                self.remove(pool, id);
                keys.extend(self.root.iter().flat_map(|_| [key, key.checkpoint()]));
            }
        }
        let removed = HashSet::<&Key>::from_iter(&keys);
        self.departures.retain(|(entry, _)| !removed.contains(&entry.key));
        keys
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).expect("only leaves are removed")
    }

    fn add_leaf(
        &mut self,
        parent: NodeId,
        tokens: [u32; PAGE_TOKENS],
        page: Option<u32>,
        sinks: Vec<u8>,
    ) -> NodeId {
        let id = self.tick();
        if let Some(node) = self.nodes.get_mut(&parent) {
            node.children += 1;
            self.leaves.remove(&(node.last_used, parent));
        }
        let before = self.root.map(|root| self.nodes.get(&parent).map_or(root, |node| node.key));
        let node = Node {
            parent,
            tokens,
            children: 0,
            page,
            sinks,
            checkpoint: None,
            last_used: id,
            key: before.map(|key| key.next_page(&tokens)).unwrap_or_default(),
            rank: Rank::LOWEST,
            is_offered: false,
        };
        self.nodes.insert(id, node);
        self.by_parent.insert((parent, tokens), id);
        self.leaves.insert((id, id));
        id
    }

    /// Records a use of some nodes.
    fn touch(&mut self, path: &[NodeId]) {
        let (now, time) = (self.tick(), SystemTime::now());
        for (page, &id) in path.iter().enumerate() {
            let node = self.node(id);
            node.rank = Rank::new(time, page);
            let before = std::mem::replace(&mut node.last_used, now);
            if node.children == 0 {
                self.leaves.remove(&(before, id));
                self.leaves.insert((now, id));
            }
        }
    }

    fn touch_checkpoint(&mut self, id: NodeId) {
        let now = self.tick();
        if let Some(checkpoint) = &mut self.node(id).checkpoint {
            let before = std::mem::replace(&mut checkpoint.last_used, now);
            self.checkpoints.remove(&(before, id));
            self.checkpoints.insert((now, id));
        }
    }

    fn remove_checkpoint(&mut self, pool: &mut Pool, id: NodeId) {
        self.departures.extend(self.root.and_then(|_| self.nodes[&id].checkpoint_entry()));
        if let Some(checkpoint) = self.node(id).checkpoint.take() {
            self.checkpoints.remove(&(checkpoint.last_used, id));
            pool.release_pages(PagePool::Window, checkpoint.window_pages.into_iter());
            checkpoint.state.into_iter().for_each(|state| pool.release_state(state));
        }
    }

    fn trim(&mut self, pool: &mut Pool) {
        while self.nodes.len() > self.max_nodes
            && let Some(&(_, leaf)) = self.leaves.first()
        {
            self.remove(pool, leaf);
        }
        // With no checkpoints of their own, sequences bring only those of a saved file.
        while self.max_checkpoints > 0
            && self.checkpoints.len() > self.max_checkpoints
            && let Some(&(_, id)) = self.checkpoints.first()
        {
            self.remove_checkpoint(pool, id);
        }
    }
}
