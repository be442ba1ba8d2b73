//! The op that chooses what sparse attention reads.

use std::sync::Arc;

use kvern_formats::{BLOCK_TOKENS, MAX_HEAD_SIZE, Matrix, PAGE_BLOCKS, Rope, STRIP_COLUMNS};

use super::definition::{Definition, check_distinct};
use crate::error::require;
use crate::{BufferId, CacheId, CacheShape, Feature, OpKind, Program, Result, Rows};

/// Keeps one key for each block of [`BLOCK_TOKENS`] positions, and finds each token's best blocks.
///
/// The last token of a block stores its key, in f16. A token then scores each whole block up to its
/// own position as `Σ max(query · key, 0)` over its heads, and lists the best. Of equal scores, the
/// earlier block wins. A query that is not finite leaves its own choice unspecified, but in order.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Indexer {
    /// `[tokens, heads, size]`
    pub query: BufferId,
    /// `[tokens, size]`
    pub key: BufferId,
    /// `[pairs][cos, sin]`: a key's dimensions `i` and `i + pairs` turn by these as it is stored.
    pub turns: Arc<[f32]>,
    /// A [`CacheShape::Index`] of `size`.
    pub cache: CacheId,
    /// `[tokens, budget]`: the blocks' indices, ascending. A token with fewer blocks lists them all,
    /// and then zeros.
    pub output: BufferId,
    /// The scores that a backend's scratch holds, a multiple of [`PAGE_BLOCKS`]. A step with more
    /// goes through in passes, and no sequence may have more blocks.
    pub score_room: usize,
}

impl Indexer {
    /// Enough for a context of 16 million tokens. A block's index is then exact in f32.
    pub const MAX_SCORE_ROOM: usize = 1 << 22;

    /// For keys that `rope` has turned to their own positions. Each is stored as at its block's first.
    pub fn new([query, key]: [BufferId; 2], rope: &Rope, cache: CacheId, output: BufferId) -> Self {
        let turns = rope.turns(BLOCK_TOKENS - 1).flat_map(|[cos, sin]| [cos, -sin]).collect();
        Self { query, key, turns, cache, output, score_room: Self::MAX_SCORE_ROOM }
    }

    /// The heads, their size and the budget, in a program that has accepted the op.
    pub fn shape(&self, program: &Program) -> [usize; 3] {
        let width = |id: BufferId| program.buffers()[id.0].width;
        [width(self.query) / width(self.key), width(self.key), width(self.output)]
    }

    /// For a step in which no sequence has more than so many pages: the scores from one token's to
    /// the next's in the scratch, and the tokens of a pass.
    pub fn passes(&self, pages: usize) -> [usize; 2] {
        let stride = (pages.max(1) * PAGE_BLOCKS).min(self.score_room);
        [stride, self.score_room / stride]
    }

    /// Dimension `index` of a key as it is stored.
    #[inline]
    pub fn turned(&self, key: &[f32], index: usize) -> f32 {
        let pairs = self.turns.len() / 2;
        if index >= 2 * pairs {
            return key[index];
        }
        let pair = index % pairs;
        let (cos, sin) = (self.turns[2 * pair], self.turns[2 * pair + 1]);
        let (first, second) = (key[pair], key[pair + pairs]);
        if index < pairs { first * cos - second * sin } else { first * sin + second * cos }
    }
}

impl<'a> Definition<'a> for &'a Indexer {
    fn kind(self) -> OpKind {
        OpKind::Indexer
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.query, self.key]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        Some(self.cache)
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.query, self.key, self.output])?;
        for id in [self.query, self.key, self.output] {
            program.check_f32(id, Rows::Tokens, program.buffer(id)?.width)?;
        }
        let (width, size) = (program.buffer(self.query)?.width, program.buffer(self.key)?.width);
        require!(
            size.is_multiple_of(STRIP_COLUMNS) && size <= MAX_HEAD_SIZE,
            "a key has a multiple of {STRIP_COLUMNS} values up to {MAX_HEAD_SIZE}, not {size}"
        );
        require!(width.is_multiple_of(size), "{width} columns are not heads of {size}");
        let turned = self.turns.len();
        require!(
            turned.is_multiple_of(2) && (2..=size).contains(&turned),
            "{turned} dimensions cannot turn in a key of {size}"
        );
        let room = self.score_room;
        require!(
            room.is_multiple_of(PAGE_BLOCKS) && (1..=Indexer::MAX_SCORE_ROOM).contains(&room),
            "there cannot be room for {room} scores"
        );
        let holds_keys = program.cache(self.cache)?.shape == CacheShape::Index(size);
        require!(holds_keys, "cache {} is no index of keys of {size}", self.cache.0);
        Ok(())
    }
}
