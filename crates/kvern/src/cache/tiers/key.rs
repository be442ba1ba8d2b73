//! Names for pages and checkpoints, by all that their bytes depend on.

use std::fmt;

use sha2::{Digest, Sha256};

/// A page's is the SHA-256 of the key before it and its own tokens. The first follows the model's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub(in crate::cache) struct Key(pub [u8; 32]);

impl Key {
    pub fn of_model(identity: &[u8]) -> Self {
        Self(Sha256::digest(identity).into())
    }

    pub fn next_page(self, tokens: &[u32]) -> Self {
        let bytes = Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes()));
        self.followed_by(&bytes)
    }

    /// That of the checkpoint at the end of this page.
    pub fn checkpoint(self) -> Self {
        self.followed_by(b"checkpoint")
    }

    fn followed_by(self, bytes: &[u8]) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(bytes).finalize().into())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
