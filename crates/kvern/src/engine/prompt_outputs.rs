//! What a request wants of its prompt's own tokens: an embedding, or their probabilities.

use std::ops::Range;

use super::{Event, Request, Token};
use crate::{Error, Pooling, Result, Session};

pub(super) enum PromptOutputs {
    None,
    Embedding {
        pooling: Pooling,
        values: Vec<f32>,
    },
    /// With how many alternatives each token gets, and how many tokens have been reported.
    Scores {
        alternatives: usize,
        reported: usize,
    },
}

impl PromptOutputs {
    pub fn of(request: &Request) -> Self {
        match request.pooling {
            Some(pooling) => Self::Embedding { pooling, values: Vec::new() },
            None if request.scores_prompt => {
                Self::Scores { alternatives: request.alternatives.unwrap_or(0), reported: 0 }
            }
            None => Self::None,
        }
    }

    /// Whether each of the prompt's tokens must give an output, and not only the last.
    pub fn needs_every_token(&self) -> bool {
        !matches!(self, Self::None | Self::Embedding { pooling: Pooling::Last | Pooling::Rank, .. })
    }

    pub fn is_embedding(&self) -> bool {
        matches!(self, Self::Embedding { .. })
    }

    /// Takes the outputs of `positions` in the prompt, which are the step's from `first_row` on. A
    /// request that has been preempted comes by again from the start.
    pub fn take(
        &mut self,
        session: &mut Session,
        prompt: &[u32],
        positions: Range<usize>,
        first_row: usize,
    ) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        let rows = first_row..first_row + positions.len();
        match self {
            Self::None => {}
            Self::Embedding { pooling, values } => {
                let states = session.hidden_states(rows)?;
                for (position, state) in positions.zip(states) {
                    pool(*pooling, position, &state, values);
                }
            }
            Self::Scores { alternatives, reported } => {
                for (position, row) in positions.zip(rows) {
                    let Some(&id) = prompt.get(position + 1).filter(|_| position == *reported)
                    else {
                        continue;
                    };
                    let mut row = session.row(row);
                    if !row.shortlist.is_finite() {
                        return Err(Error::NonFiniteLogits);
                    }
                    let (own, alternatives) = row.log_probabilities(id, *alternatives)?;
                    let (text, controls) = Default::default();
                    let token =
                        Token { id, text, controls, log_probability: Some(own), alternatives };
                    events.push(Event::PromptToken(token));
                    *reported += 1;
                }
            }
        }
        Ok(events)
    }

    pub fn into_embedding(self) -> Vec<f32> {
        match self {
            Self::Embedding { values, .. } => values,
            _ => Vec::new(),
        }
    }
}

fn pool(pooling: Pooling, position: usize, state: &[f32], values: &mut Vec<f32>) {
    match pooling {
        _ if position == 0 => state.clone_into(values),
        Pooling::None => values.extend(state),
        Pooling::First => {}
        Pooling::Mean => {
            for (mean, value) in values.iter_mut().zip(state) {
                *mean += (value - *mean) / (position + 1) as f32;
            }
        }
        _ => state.clone_into(values),
    }
}
