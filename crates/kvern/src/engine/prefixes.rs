//! The full pages that sequences have computed, as a tree over their tokens.
//!
//! The tree is one more holder of those pages, so they outlast their sequence, and any sequence with
//! the same prefix can read them in place. A full page is never written again.

use std::collections::HashMap;

use kvern_formats::{PAGE_TOKENS, SINK_TOKENS};
use kvern_ops::{Batch, PagePool};

use crate::pool::Pool;
use crate::sequence::{Checkpoint, page_start, seen_pages};
use crate::{Result, SequenceId, Session};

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
    resume: Option<Resume>,
    used: u64,
}

/// A checkpoint at the end of a node: what the layers that forget need, to go on from there.
struct Resume {
    /// The last entries of the window's page table.
    window_pages: Vec<u32>,
    state: Option<usize>,
    used: u64,
}

impl Resume {
    fn share(&self, pool: &mut Pool) {
        pool.share_pages(PagePool::Window, &self.window_pages);
        self.state.into_iter().for_each(|state| pool.share_state(state));
    }

    fn release(self, pool: &mut Pool) {
        pool.release_pages(PagePool::Window, self.window_pages.into_iter());
        self.state.into_iter().for_each(|state| pool.release_state(state));
    }
}

/// What the tree has of a prompt.
pub(super) struct Match {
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

pub(super) struct Prefixes {
    nodes: HashMap<NodeId, Node>,
    by_parent: HashMap<(NodeId, [u32; PAGE_TOKENS]), NodeId>,
    max_nodes: usize,
    max_checkpoints: usize,
    /// Counts events. It gives the times of use, and the ids.
    clock: u64,
}

impl Prefixes {
    pub fn new(max_nodes: usize, max_checkpoints: usize) -> Self {
        let (nodes, by_parent) = Default::default();
        Self { nodes, by_parent, max_nodes, max_checkpoints, clock: ROOT }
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

    fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).expect("only leaves are removed")
    }

    /// The last token is left out, since its logits are not stored.
    pub fn find(&self, session: &Session, prompt: &[u32]) -> Match {
        let mut path = self.walk(&prompt[..prompt.len() - 1]);
        let common = path.len() * PAGE_TOKENS;
        if session.retention.forgets() {
            let last = path.iter().rposition(|id| self.nodes[id].resume.is_some());
            path.truncate(last.map_or(0, |index| index + 1));
        }
        Match { path, common }
    }

    pub fn pages(&self, found: &Match) -> impl Iterator<Item = u32> {
        found.path.iter().filter_map(|id| self.nodes[id].page)
    }

    /// Makes a sequence the prefix that has just been found. After a failure it is empty.
    pub fn adopt(&mut self, session: &mut Session, id: SequenceId, found: &Match) -> Result<()> {
        let (Some(first), Some(&last)) = (found.path.first(), found.path.last()) else {
            return Ok(());
        };
        let first = &self.nodes[first];
        let has_sinks = session.tokens(id)?.starts_with(&first.tokens[..SINK_TOKENS]);
        session.rewind(id, 0)?;
        if !has_sinks {
            session.write_slot(id.slot, PAGE_TOKENS, &first.sinks)?;
        }
        let (now, position) = (self.tick(), found.tokens());
        let Session { sequences, pool, retention, .. } = session;
        let sequence = &mut sequences[id.slot];
        for &id in &found.path {
            let node = self.node(id);
            node.used = now;
            sequence.tokens.extend(node.tokens);
            sequence.pages.extend(node.page);
        }
        pool.share_pages(PagePool::Full, &sequence.pages);
        sequence.shared = position;
        if let Some(resume) = &mut self.node(last).resume {
            resume.used = now;
            resume.share(pool);
            let passed = retention.window.map_or(0, |window| seen_pages(position, window).start);
            sequence.window_pages.resize(passed, Batch::NO_PAGE);
            sequence.window_pages.extend(&resume.window_pages);
            sequence.state = resume.state;
            sequence.checkpoints.push(Checkpoint {
                position,
                state: resume.state,
                is_pinned: true,
            });
        }
        Ok(())
    }

    /// Adds a sequence's full pages and pinned checkpoints, or all its checkpoints once it is done.
    pub fn publish(&mut self, session: &mut Session, id: SequenceId, is_done: bool) -> Result<()> {
        let mut path = self.walk(session.tokens(id)?);
        let length = page_start(session.tokens(id)?.len());
        let lacks_sinks = path.is_empty() && length > 0;
        let mut sinks = if lacks_sinks { session.read_slot(id.slot, length)? } else { Vec::new() };

        let Session { sequences, pool, retention, .. } = session;
        let sequence = &mut sequences[id.slot];
        sequence.shared = length;
        for (index, &tokens) in sequence.tokens.as_chunks().0.iter().enumerate().skip(path.len()) {
            let (id, parent) = (self.tick(), path.last().copied().unwrap_or(ROOT));
            let (page, sinks) = (sequence.pages.get(index).copied(), std::mem::take(&mut sinks));
            pool.share_pages(PagePool::Full, page.as_slice());
            let node = Node { parent, tokens, children: 0, page, sinks, resume: None, used: id };
            self.nodes.insert(id, node);
            self.by_parent.insert((parent, tokens), id);
            self.nodes.entry(parent).and_modify(|parent| parent.children += 1);
            path.push(id);
        }
        let now = self.tick();
        path.iter().for_each(|&id| self.node(id).used = now);
        for kept in sequence.checkpoints.iter().filter(|kept| is_done || kept.is_pinned) {
            let used = self.tick();
            let node = self.node(path[kept.position / PAGE_TOKENS - 1]);
            let resume = node.resume.get_or_insert_with(|| {
                let seen = retention.window.map_or(0..0, |size| seen_pages(kept.position, size));
                let window_pages = sequence.window_pages[seen].to_vec();
                let resume = Resume { window_pages, state: kept.state, used };
                resume.share(pool);
                resume
            });
            resume.used = used;
        }
        self.trim(pool);
        Ok(())
    }

    fn trim(&mut self, pool: &mut Pool) {
        while self.nodes.len() > self.max_nodes
            && let Some((_, leaf)) = self.oldest_leaf(|_| true)
        {
            self.remove(pool, leaf);
        }
        if self.max_checkpoints > 0 {
            let nodes = self.nodes.values_mut();
            let mut kept =
                Vec::from_iter(nodes.map(|node| &mut node.resume).filter(|it| it.is_some()));
            kept.sort_unstable_by_key(|resume| resume.as_ref().map(|resume| resume.used));
            let extra = kept.len().saturating_sub(self.max_checkpoints);
            kept.drain(..extra).filter_map(Option::take).for_each(|resume| resume.release(pool));
        }
    }

    /// Of the leaves whose page is `wanted`, the least recently used: when that was, and which.
    pub fn oldest_leaf(&self, wanted: impl Fn(u32) -> bool) -> Option<(u64, NodeId)> {
        let leaves = self.nodes.iter().filter(|(_, node)| node.children == 0);
        let leaves = leaves.filter(|(_, node)| node.page.is_none_or(&wanted));
        leaves.map(|(&id, node)| (node.used, id)).min()
    }

    pub fn remove(&mut self, pool: &mut Pool, leaf: NodeId) {
        let Some(node) = self.nodes.remove(&leaf) else { return };
        self.by_parent.remove(&(node.parent, node.tokens));
        self.nodes.entry(node.parent).and_modify(|parent| parent.children -= 1);
        pool.release_pages(PagePool::Full, node.page.into_iter());
        node.resume.into_iter().for_each(|resume| resume.release(pool));
    }

    /// Removes the pages of these tokens, back to where another text branches off.
    pub fn forget(&mut self, session: &mut Session, id: SequenceId) -> Result<()> {
        for node in self.walk(session.tokens(id)?).into_iter().rev() {
            if self.nodes[&node].children == 0 {
                self.remove(&mut session.pool, node);
            }
        }
        Ok(())
    }
}
