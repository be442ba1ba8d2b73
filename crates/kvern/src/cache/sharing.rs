//! Prefix caching: a sequence publishes its full pages, and any other with the same first tokens
//! adopts them. Nothing is copied but the attention sinks, which lie in each sequence's own slot.

use kvern_formats::{PAGE_TOKENS, SINK_TOKENS};

use super::prefixes::Match;
use super::{Cache, page_start};
use crate::Result;

impl Cache {
    /// What has been published of a prompt. Its last token is left out, as logits are not stored.
    pub fn find_prefix(&self, prompt: &[u32]) -> Match {
        self.prefixes.find(&prompt[..prompt.len() - 1], self.retention.forgets())
    }

    /// Makes a sequence the prefix that has just been found. After a failure it is empty.
    pub fn adopt(&mut self, slot: usize, found: &Match) -> Result<()> {
        let Some((first_tokens, sinks)) = self.prefixes.first_page(found) else { return Ok(()) };
        let has_sinks = self.tokens(slot).starts_with(&first_tokens[..SINK_TOKENS]);
        let sinks = (!has_sinks).then(|| sinks.to_vec());
        self.rewind(slot, 0);
        if let Some(sinks) = sinks {
            self.write_slot(slot, PAGE_TOKENS, &sinks)?;
        }
        self.prefixes.share_with(&mut self.sequences[slot], found, &self.retention, &mut self.pool);
        Ok(())
    }

    /// Offers a sequence's full pages and pinned checkpoints, or all its checkpoints once it is done.
    pub fn publish(&mut self, slot: usize, is_done: bool) -> Result<()> {
        if !self.prefixes.is_enabled() {
            return Ok(());
        }
        let length = page_start(self.tokens(slot).len());
        let lacks_sinks = length > 0 && !self.prefixes.has_first_page(self.tokens(slot));
        let sinks = if lacks_sinks { self.read_slot(slot, length)? } else { Vec::new() };
        let sequence = &mut self.sequences[slot];
        sequence.shared = length;
        self.prefixes.insert(sequence, sinks, is_done, &self.retention, &mut self.pool);
        if is_done {
            self.offer_to_disk(slot);
        }
        Ok(())
    }

    /// Empties a sequence, and withdraws what it has published from every tier, back to where another branches off.
    pub fn erase(&mut self, slot: usize) {
        for key in self.prefixes.remove_branch(&self.sequences[slot].tokens, &mut self.pool) {
            self.tiers.iter_mut().for_each(|tiers| tiers.forget(key));
        }
        self.rewind(slot, 0);
    }
}
