//! Cache types for some layers, in place of the session's own.

use std::ops::RangeInclusive;
use std::str::FromStr;

use kvern_model::{Attention, Mixer};

use crate::error::require;
use crate::{CacheType, Error, Model, Result, SessionOptions};

/// The cache types of some layers, written `LAYERS=TYPE` or `LAYERS=KEYS/VALUES`. The layers are one
/// index from 0, a range such as `0-3`, or `swa` for all that have a sliding window.
///
/// ```
/// let mut options = kvern::SessionOptions::default();
/// options.layer_types = vec!["0-1=f16".parse()?, "swa=q8_0/kv4".parse()?];
/// # Ok::<(), kvern::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LayerTypes {
    /// `None` for those with a window.
    layers: Option<RangeInclusive<usize>>,
    types: [CacheType; 2],
}

impl FromStr for LayerTypes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || {
            Error::Invalid(format!(
                "{text:?} is not LAYERS=TYPE: write it as in 0=f16, 2-5=q8_0/kv4 or swa=f16"
            ))
        };
        let (layers, types) = text.split_once('=').ok_or_else(malformed)?;
        let (keys, values) = types.split_once('/').unwrap_or((types, types));
        let types = [keys.parse()?, values.parse()?];
        if layers == "swa" {
            return Ok(Self { layers: None, types });
        }
        let (first, last) = layers.split_once('-').unwrap_or((layers, layers));
        match (first.parse(), last.parse()) {
            (Ok(first), Ok(last)) if first <= last => {
                Ok(Self { layers: Some(first..=last), types })
            }
            _ => Err(malformed()),
        }
    }
}

impl LayerTypes {
    fn covers(&self, index: usize, block: &Attention) -> bool {
        self.layers.as_ref().map_or(block.window.is_some(), |layers| layers.contains(&index))
    }
}

/// The layers that store keys and values, each with its index.
fn storing_layers(model: &Model) -> impl Iterator<Item = (usize, &Attention)> {
    model.layers.iter().enumerate().filter_map(|(index, layer)| match &layer.mixer {
        Mixer::Attention(block) if block.cache_of_layer.is_none() => Some((index, block)),
        _ => None,
    })
}

impl SessionOptions {
    /// The types of one layer's keys and values.
    pub(crate) fn types_of(&self, index: usize, block: &Attention) -> [CacheType; 2] {
        if let Some(rule) = self.layer_types.iter().rfind(|rule| rule.covers(index, block)) {
            return rule.types;
        }
        let is_raised = |ty: CacheType| block.prefers_exact_cache && ty.bits() < 16;
        [self.key_type, self.value_type].map(|ty| if is_raised(ty) { CacheType::F16 } else { ty })
    }

    /// Each layer whose types are not [`Self::key_type`] and [`Self::value_type`], with its own.
    #[doc(hidden)]
    pub fn exceptional_layers(&self, model: &Model) -> Vec<(usize, [CacheType; 2])> {
        let all = storing_layers(model).map(|(index, block)| (index, self.types_of(index, block)));
        all.filter(|(_, types)| *types != [self.key_type, self.value_type]).collect()
    }

    /// Refuses a rule that would do nothing, or that names a layer which the model lacks.
    pub(crate) fn check_layer_types(&self, model: &Model) -> Result<()> {
        let count = model.layers.len();
        for rule in &self.layer_types {
            let is_used = storing_layers(model).any(|(index, block)| rule.covers(index, block));
            let Some(layers) = &rule.layers else {
                require!(
                    is_used,
                    "a cache type is given for sliding windows, but no layer has one"
                );
                continue;
            };
            let (first, last) = (layers.start(), layers.end());
            require!(
                *last < count,
                "a cache type is given for layer {last}, but the model's are 0 to {}",
                count - 1
            );
            require!(
                is_used,
                "a cache type is given for layers {first} to {last}, which store no keys or values"
            );
        }
        Ok(())
    }
}
