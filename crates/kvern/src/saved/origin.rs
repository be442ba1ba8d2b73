//! What a saved cache was computed by. Under anything else its numbers mean nothing.

use std::sync::OnceLock;

use kvern_formats::{Gating, Matrix};
use kvern_model::{Layer, Mixer};

use crate::{CacheType, Model, SessionOptions};

/// Loading derives some numbers with `exp` and `pow`, whose last bit differs between systems.
const TOLERANCE: f64 = 1e-6;
/// How much of each routed expert's matrix is read. Experts are tens of gigabytes that may never be
/// resident together, and training or quantising one changes all of its rows.
const EXPERT_SAMPLE_BYTES: usize = 1024;

#[derive(Clone)]
pub(super) struct Identity {
    /// For messages only, since a file can be renamed.
    pub name: String,
    /// The sum of every matrix's CRC-32, which for a routed expert is that of a sample.
    pub matrices: u64,
    /// The sum of the magnitudes in all norms and biases.
    pub vectors: f64,
    /// A sum over what the layers take from the settings: RoPE, the scales, the windows and routing.
    pub settings: f64,
    pub key_type: String,
    pub value_type: String,
}

impl Identity {
    /// Why a file of this identity cannot be used by a session of the other.
    pub fn mismatch(&self, session: &Self) -> Option<String> {
        let is_close = |a: f64, b: f64| (a - b).abs() <= TOLERANCE * b.abs();
        let Self { name, key_type, value_type, .. } = self;
        if self.matrices != session.matrices {
            Some(format!(
                "it was saved under another model, {name:?}, whose weights are not those of this \
                 one, {:?}",
                session.name
            ))
        } else if !is_close(self.settings, session.settings) {
            Some(
                "it was saved under other settings of this model's RoPE, attention or experts"
                    .into(),
            )
        } else if !is_close(self.vectors, session.vectors) {
            // Where RoPE turns part of a head, YaRN's attention factor lies in a norm.
            Some("it was saved under another model's norms and biases, or another RoPE attention factor".into())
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

/// A session's model and cache types. Their identity reads many weights, so it waits until needed.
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
            let whole = matrices.into_iter().map(|matrix| checksum(matrix, usize::MAX));
            let experts = self.model.expert_weights().into_iter();
            let checksums =
                whole.chain(experts.map(|matrix| checksum(matrix, EXPERT_SAMPLE_BYTES)));
            let magnitudes = vectors.into_iter().flatten().map(|&value| f64::from(value.abs()));
            let settings =
                self.model.layers.iter().flat_map(settings).filter(|&number| number > 0.0);
            let [key_type, value_type] = self.types.map(|ty| ty.name().to_owned());
            Identity {
                name: self.model.name.chars().take(200).collect(),
                matrices: checksums.map(u64::from).sum(),
                vectors: magnitudes.filter(|magnitude| magnitude.is_finite()).sum(),
                settings: settings.map(|number| number.ln().abs()).sum(),
                key_type,
                value_type,
            }
        })
    }
}

/// The CRC-32 of a matrix's first bytes, and of its scale if it has one.
fn checksum(matrix: &Matrix, most_bytes: usize) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&matrix.data()[..matrix.data().len().min(most_bytes)]);
    if matrix.scale() != 1.0 {
        hasher.update(&matrix.scale().to_le_bytes());
    }
    hasher.finalize()
}

/// The numbers that a layer takes from the model's settings.
fn settings(layer: &Layer) -> Vec<f64> {
    let mut numbers = Vec::new();
    if let Mixer::Attention(block) = &layer.mixer {
        numbers.extend(block.rope.inverse_frequencies());
        numbers.extend([f64::from(block.scale), block.window.unwrap_or(1) as f64]);
    }
    if let Some(mixture) = &layer.feed_forward.experts {
        numbers.push(mixture.router.used as f64);
        if let Gating::Clamped { limit } = mixture.gating {
            numbers.push(limit.into());
        }
    }
    numbers
}
