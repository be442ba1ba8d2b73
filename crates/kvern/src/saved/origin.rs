//! What a saved cache was computed by. Under anything else its numbers mean nothing.

use std::sync::OnceLock;

use kvern_model::Mixer;

use crate::{CacheType, Model, SessionOptions};

/// Loading derives some numbers with `exp` and `pow`, whose last bit differs between systems.
const TOLERANCE: f64 = 1e-6;

#[derive(Clone)]
pub(super) struct Identity {
    /// For messages only, since a file can be renamed.
    pub name: String,
    /// The sum of every matrix's CRC-32.
    pub matrices: u64,
    /// The sum of the magnitudes in all norms and biases.
    pub vectors: f64,
    /// A sum over what attention takes from the settings: RoPE, the scales and the windows.
    pub settings: f64,
    pub key_type: String,
    pub value_type: String,
}

impl Identity {
    /// Why a file of this identity cannot be used by a session of the other.
    pub fn mismatch(&self, session: &Self) -> Option<String> {
        let is_close = |a: f64, b: f64| (a - b).abs() <= TOLERANCE * b.abs();
        let Self { name, key_type, value_type, .. } = self;
        if self.matrices != session.matrices || !is_close(self.vectors, session.vectors) {
            Some(format!(
                "it was saved under another model, {name:?}, whose weights are not those of this \
                 one, {:?}",
                session.name
            ))
        } else if !is_close(self.settings, session.settings) {
            Some("it was saved under other settings of this model's RoPE or attention".into())
        } else if (key_type, value_type) != (&session.key_type, &session.value_type) {
            Some(format!(
                "it was saved with the cache types {} (keys) and {} (values), not {} and {}",
                key_type.escape_debug(),
                value_type.escape_debug(),
                session.key_type,
                session.value_type
            ))
        } else {
            None
        }
    }
}

/// A session's model and cache types. Their identity reads every weight, so it waits until needed.
pub(crate) struct Origin {
    model: Model,
    types: [CacheType; 2],
    identity: OnceLock<Identity>,
}

impl Origin {
    pub fn new(model: &Model, options: &SessionOptions) -> Self {
        let types = [options.key_type, options.value_type];
        Self { model: model.clone(), types, identity: OnceLock::new() }
    }

    pub(super) fn identity(&self) -> &Identity {
        self.identity.get_or_init(|| {
            let (matrices, vectors) = self.model.weights();
            let checksums = matrices.iter().map(|matrix| crc32fast::hash(matrix.data()));
            let magnitudes = vectors.into_iter().flatten().map(|&value| f64::from(value.abs()));
            let settings = self.model.layers.iter().map(|layer| match &layer.mixer {
                Mixer::Attention(block) => {
                    let frequencies = block.rope.inverse_frequencies().iter().copied();
                    let others = [f64::from(block.scale), block.window.unwrap_or(1) as f64];
                    let numbers = frequencies.chain(others).filter(|&number| number > 0.0);
                    numbers.map(|number| number.ln().abs()).sum()
                }
                _ => 0.0,
            });
            let [key_type, value_type] = self.types.map(|ty| ty.name().to_owned());
            Identity {
                name: self.model.name.chars().take(200).collect(),
                matrices: checksums.map(u64::from).sum(),
                vectors: magnitudes.filter(|magnitude| magnitude.is_finite()).sum(),
                settings: settings.sum(),
                key_type,
                value_type,
            }
        })
    }
}
