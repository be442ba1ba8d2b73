//! What a saved cache was computed by. Under anything else its numbers mean nothing.

use std::sync::OnceLock;

use kvern_formats::{Matrix, SplitMix64};
use kvern_model::Fact;

use super::version_1::Sums;
use crate::{CacheType, Model, SessionOptions};

/// Loading derives some numbers with `exp` and `pow`, whose last bit differs between systems.
pub(super) const TOLERANCE: f64 = 1e-6;

/// A model's [`Fact`]s, in few bytes.
pub(super) struct Fingerprint {
    /// A CRC-32 over all the matrices in order.
    pub weights: u32,
    /// The same over the exact settings.
    pub settings: u32,
    /// A weighted sum of each list of numbers, in order.
    pub sums: Vec<f64>,
}

/// How a file knows its model, by the version of its format.
pub(super) enum Identity {
    Version1(Sums),
    Version2(Fingerprint),
}

pub(super) enum Difference {
    Weights,
    /// What it is, in words.
    Setting(String),
}

/// A fingerprint, with what it takes to compare another with it.
struct Known {
    fingerprint: Fingerprint,
    /// For each sum, what it is of and how far another may lie from it.
    sums: Vec<(String, f64)>,
}

/// A session's model and cache types. Knowing the model reads all its weights, and so waits until
/// it is needed.
pub(crate) struct Origin {
    model: Model,
    types: [CacheType; 2],
    /// The layers that have other types than those.
    exceptions: Vec<(usize, [CacheType; 2])>,
    known: OnceLock<Known>,
    version_1: OnceLock<Sums>,
}

impl Origin {
    pub fn new(model: &Model, options: &SessionOptions) -> Self {
        let types = [options.key_type, options.value_type];
        Self {
            model: model.clone(),
            types,
            exceptions: options.exceptional_layers(model),
            known: OnceLock::new(),
            version_1: OnceLock::new(),
        }
    }

    /// For messages only, since a file can be renamed.
    pub(super) fn name(&self) -> String {
        self.model.name.chars().take(200).collect()
    }

    /// Those of the keys and of the values.
    pub(super) fn type_names(&self) -> [&'static str; 2] {
        self.types.map(CacheType::name)
    }

    pub(super) fn fingerprint(&self) -> &Fingerprint {
        &self.known().fingerprint
    }

    /// All of that as bytes, to name pages by. The sums lose the bits that may differ between systems.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let Fingerprint { weights, settings, sums } = self.fingerprint();
        let sums = sums.iter().map(|&sum| (sum as f32).to_bits());
        let words = [*weights, *settings].into_iter().chain(sums).flat_map(u32::to_le_bytes);
        words.chain(self.type_names().join("/").into_bytes()).collect()
    }

    /// How the model of a file differs from this one.
    pub(super) fn difference(&self, file: &Identity) -> Option<Difference> {
        let file = match file {
            Identity::Version1(_) if !self.exceptions.is_empty() => {
                return Some(Difference::Setting("cache types for some layers".into()));
            }
            Identity::Version1(sums) => {
                return sums.difference(self.version_1.get_or_init(|| Sums::of(&self.model)));
            }
            Identity::Version2(fingerprint) => fingerprint,
        };
        let Known { fingerprint: own, sums } = self.known();
        if file.weights != own.weights {
            return Some(Difference::Weights);
        }
        if file.settings != own.settings || file.sums.len() != own.sums.len() {
            let settings = "epsilons, windows, activations, heads, routing of experts, or cache types for some layers";
            return Some(Difference::Setting(settings.into()));
        }
        let are_close = |index: usize| (file.sums[index] - own.sums[index]).abs() <= sums[index].1;
        let index = (0..sums.len()).find(|&index| !are_close(index))?;
        Some(Difference::Setting(sums[index].0.clone()))
    }

    fn known(&self) -> &Known {
        self.known.get_or_init(|| {
            let mut weights = crc32fast::Hasher::new();
            let mut settings = crc32fast::Hasher::new();
            let mut sums = Vec::new();
            let mut descriptions = Vec::new();
            for (place, fact) in self.model.facts() {
                match fact {
                    Fact::Matrix(matrix) => add_matrix(&mut weights, matrix),
                    Fact::Exact(number) => settings.update(&number.to_le_bytes()),
                    Fact::Numbers(what, numbers) => {
                        let (sum, tolerance) = weighted_sum(&numbers);
                        sums.push(sum);
                        descriptions.push((format!("{what} in {place}"), tolerance));
                    }
                }
            }
            for (layer, [keys, values]) in &self.exceptions {
                settings.update(format!("{layer}={keys}/{values},").as_bytes());
            }
            let fingerprint =
                Fingerprint { weights: weights.finalize(), settings: settings.finalize(), sums };
            Known { fingerprint, sums: descriptions }
        })
    }
}

fn add_matrix(hasher: &mut crc32fast::Hasher, matrix: &Matrix) {
    let sizes = [matrix.rows(), matrix.cols()].map(|size| size as u32);
    for word in [matrix.ty().ggml_id(), sizes[0], sizes[1], matrix.scale().to_bits()] {
        hasher.update(&word.to_le_bytes());
    }
    hasher.update(matrix.data());
}

/// A sum that changes with any one number and with their order, and how far rounding can move it.
fn weighted_sum(numbers: &[f64]) -> (f64, f64) {
    let mut random = SplitMix64(0);
    let mut sum = 0.0;
    let mut squares = 0.0;
    for &number in numbers {
        // From 1 to 2, of either sign, so that the errors of rounding do not add up.
        let bits = random.next_u64();
        let weight = f64::from_bits(bits & 0x800f_ffff_ffff_ffff | 1f64.to_bits());
        if number.is_finite() {
            sum += weight * number;
            squares += number * number;
        }
    }
    (sum, TOLERANCE * squares.sqrt())
}
