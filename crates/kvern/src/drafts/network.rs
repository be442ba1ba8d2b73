//! Drafting with a network, a token in each pass: the model's own MTP block, or a small model.
//!
//! The block's keys, values and state are in the model's own cache, and every step adds to them. So
//! they are shared, checkpointed and evicted with the model's. A small model has a session of its own,
//! which catches up with a text when it is asked for a draft.

use kvern_ops::Span;

use crate::{Result, Session};

/// The most tokens by which a small model catches up before one step, while other requests wait.
const MOST_CAUGHT_UP: usize = 2048;
/// What it lacks after a draft that was accepted whole: that one's last token, and the one sampled.
const USUAL_LAG: usize = 2;

pub(super) enum Network {
    Mtp,
    /// With its sequence for each of the engine's slots.
    Model(Vec<usize>),
}

/// A text to draft for.
#[derive(Clone, Copy)]
pub(super) struct Text<'a> {
    /// The caller's name for it.
    pub index: usize,
    /// As in [`super::Decoding`].
    pub slot: usize,
    pub sequence: usize,
    pub tokens: &'a [u32],
}

impl Network {
    pub fn of(session: &mut Session, slots: usize) -> Result<Option<Self>> {
        let Some(small) = session.draft_session() else {
            return Ok(session.has_mtp().then_some(Self::Mtp));
        };
        let sequences = small.cache_mut().add_sequences(slots)?;
        sequences.iter().for_each(|&sequence| small.cache_mut().retire(sequence));
        Ok(Some(Self::Model(sequences)))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Mtp => "the MTP block",
            Self::Model(_) => "the draft model",
        }
    }

    /// Up to `passes` tokens for each text that it is ready for, by that text's index.
    pub fn draft(
        &self,
        session: &mut Session,
        texts: &[Text<'_>],
        passes: usize,
        min_probability: f32,
    ) -> Result<Vec<(usize, Vec<u32>)>> {
        let wanted = Wanted { passes, min_probability, vocab_size: session.vocab_size() };
        let Self::Model(sequences) = self else {
            let drafts = wanted.run(session, texts, true);
            texts.iter().for_each(|text| session.cache_mut().drop_ahead(text.sequence));
            return drafts;
        };
        let small = session.draft_session().expect("the network is a model");
        let texts = Vec::from_iter(
            texts.iter().map(|text| Text { sequence: sequences[text.slot], ..*text }),
        );
        texts.iter().for_each(|text| small.cache_mut().mark_busy(text.sequence));
        let drafts = catch_up_all(small, &texts, passes).and_then(|ready| {
            // A recurrent model needs a state for each pass.
            let passes = passes.min(small.cache().free_states() / ready.len().max(1));
            Wanted { passes, ..wanted }.run(small, &ready, false)
        });
        texts.iter().for_each(|text| small.cache_mut().retire(text.sequence));
        drafts
    }
}

/// The texts that a small model can now draft for.
fn catch_up_all<'a>(
    small: &mut Session,
    texts: &[Text<'a>],
    passes: usize,
) -> Result<Vec<Text<'a>>> {
    let mut ready = Vec::new();
    for text in texts {
        if catch_up(small, text, passes)? {
            ready.push(*text);
        }
    }
    Ok(ready)
}

/// Whether the small model now lacks no more of a text than its first pass can take.
fn catch_up(
    small: &mut Session,
    &Text { sequence, tokens, .. }: &Text<'_>,
    passes: usize,
) -> Result<bool> {
    let cache = small.cache_mut();
    // What it computed for the last draft is kept as far as that was right.
    let settled = &tokens[..tokens.len() - 1];
    while cache
        .next_ahead(sequence)
        .is_some_and(|next| settled.get(cache.tokens(sequence).len()) == Some(&next))
    {
        cache.accept(sequence);
    }
    let held = cache.rewind(sequence, cache.reusable(sequence, tokens));
    cache.reserve_evicting(sequence, tokens.len() + passes - 1)?;
    let lacking = &tokens[held..];
    if lacking.len() <= USUAL_LAG.min(Span::longest(held)) {
        return Ok(true);
    }
    let count = MOST_CAUGHT_UP.min(lacking.len() - 1);
    small.extend(sequence, &lacking[..count], 0)?;
    Ok(count + 1 == lacking.len())
}

#[derive(Clone, Copy)]
struct Wanted {
    passes: usize,
    min_probability: f32,
    /// That of the model which checks the drafts.
    vocab_size: usize,
}

impl Wanted {
    /// Every text stays in every pass, since an MTP block finds each one's hidden state by its row.
    fn run(
        self,
        session: &mut Session,
        texts: &[Text<'_>],
        is_mtp: bool,
    ) -> Result<Vec<(usize, Vec<u32>)>> {
        let mut drafts = Vec::from_iter(texts.iter().map(|text| (text.index, Vec::new())));
        let mut latest =
            Vec::from_iter(texts.iter().map(|text| text.tokens[text.tokens.len() - 1]));
        for pass in 0..self.passes {
            if drafts.iter().all(|(_, tokens)| tokens.len() < pass) {
                break;
            }
            let cache = session.cache_mut();
            cache.begin_step();
            for (&Text { sequence, tokens, .. }, &token) in texts.iter().zip(&latest) {
                match pass == 0 && !is_mtp {
                    true => {
                        cache.push(sequence, &tokens[cache.tokens(sequence).len()..], 1, None)?
                    }
                    false => cache.push_ahead(sequence, token)?,
                }
            }
            if is_mtp { session.submit_mtp(pass == 0) } else { session.submit(true) }?;
            session.collect()?;
            session.cache_mut().commit();

            for (row, (_, tokens)) in drafts.iter_mut().enumerate() {
                let shortlist = session.row(row).shortlist;
                let best = shortlist.candidates().next().filter(|_| shortlist.is_finite());
                let Some(best) = best.filter(|best| (best.token as usize) < self.vocab_size) else {
                    continue;
                };
                latest[row] = best.token;
                if tokens.len() == pass && shortlist.softmax_sum().recip() >= self.min_probability {
                    tokens.push(best.token);
                }
            }
        }
        Ok(drafts)
    }
}
