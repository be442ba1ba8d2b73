//! Looking n-grams up in a table that stays in its file.

use kvern_formats::NgramTable;
use kvern_ops::{Batch, EmbedNgrams, Recurrence};

use crate::arena::Disjoint;
use crate::isa::Isa;
use crate::team::Team;

/// Tokens are shared among the threads, so that several can wait for the disk at once.
pub fn embed<S: Isa>(
    team: &mut Team<'_, S>,
    EmbedNgrams { table, .. }: &EmbedNgrams,
    batch: &Batch,
    states: &mut [f32],
    output: &mut [f32],
) {
    let (len, width) = (table.history_len(), table.width());
    let (spans, tokens) = (batch.recurrences(), batch.tokens());
    // The history before one of a span's tokens, or at its end.
    let history_at = |states: &[f32], span: &Recurrence, token: usize| {
        let mut history = [0.0; NgramTable::MAX_TOKENS];
        if let Some(from) = span.from {
            history[..len].copy_from_slice(&states[from * len..][..len]);
        }
        let latest = &tokens[span.first_token.max(token.saturating_sub(len))..token];
        latest.iter().for_each(|&id| table.remember(id, &mut history[..len]));
        history
    };
    let outputs = Disjoint::new(output);
    team.for_each_if(tokens.len() > 1, tokens.len(), |_, token| {
        let span = &spans[spans.partition_point(|span| span.tokens().end <= token)];
        // SAFETY: each item takes its own token's row.
        let row = unsafe { outputs.part(token * width, width) };
        table.look_up(tokens[token], &history_at(states, span, token)[..len], row);
    });
    for span in spans.iter().chain(batch.prefixes()) {
        let history = history_at(states, span, span.tokens().end);
        states[span.to * len..][..len].copy_from_slice(&history[..len]);
    }
}
