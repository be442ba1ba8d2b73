//! The op for what a position does to queries, apart from storing keys.

use kvern_formats::{MAX_HEAD_SIZE, Matrix, Rope, Temperature};

use super::definition::{Definition, check_distinct};
use crate::error::require;
use crate::{BufferId, CacheId, Feature, OpKind, Program, Result, Rows};

/// Applies [`Rope::apply`] to each head of each token, and any factor that its position gives.
///
/// [`crate::Append`] turns a layer's queries with its keys. This is for a layer that reads another's
/// cache and so has no keys, and for a temperature.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Rotate {
    /// `[tokens, heads, head_size]`
    pub input: BufferId,
    /// It divides the width.
    pub head_size: usize,
    /// One with no pairs turns nothing.
    pub rope: Rope,
    /// Scales whole heads.
    pub temperature: Option<Temperature>,
    /// `[tokens, heads, head_size]`
    pub output: BufferId,
}

impl Rotate {
    /// With no temperature.
    pub fn new(input: BufferId, head_size: usize, rope: Rope, output: BufferId) -> Self {
        Self { input, head_size, rope, temperature: None, output }
    }

    /// The same, with a temperature.
    pub fn with_temperature(self, temperature: impl Into<Option<Temperature>>) -> Self {
        Self { temperature: temperature.into(), ..self }
    }

    /// The temperature, or one that changes nothing.
    #[doc(hidden)]
    pub fn temperature_or_neutral(&self) -> Temperature {
        self.temperature.unwrap_or(Temperature::new(0.0, 1))
    }
}

impl<'a> Definition<'a> for &'a Rotate {
    fn kind(self) -> OpKind {
        OpKind::Rope
    }

    fn reads(self) -> Vec<BufferId> {
        vec![self.input]
    }

    fn writes(self) -> Vec<BufferId> {
        vec![self.output]
    }

    fn matrices(self) -> Vec<&'a Matrix> {
        Vec::new()
    }

    fn cache(self) -> Option<CacheId> {
        None
    }

    fn features(self, _: &Program) -> Vec<Feature> {
        Vec::new()
    }

    fn check(self, program: &Program) -> Result<()> {
        check_distinct([self.input, self.output])?;
        let width = program.buffer(self.input)?.width;
        let size = self.head_size;
        require!(
            (1..=MAX_HEAD_SIZE).contains(&size) && width.is_multiple_of(size),
            "{width} columns are not heads of {size}, which may be up to {MAX_HEAD_SIZE}"
        );
        let pairs = self.rope.pairs();
        require!(2 * pairs <= size, "RoPE turns {pairs} pairs, in a head of {size}");
        let temperature = self.temperature_or_neutral();
        require!(
            temperature.strength.is_finite() && (1..1 << 31).contains(&temperature.period),
            "{temperature:?} is out of range"
        );
        program.check_f32(self.input, Rows::Tokens, width)?;
        program.check_f32(self.output, Rows::Tokens, width)
    }
}
