//! The op for a model with several residual streams.

use kvern_formats::Activation::Sigmoid;
use kvern_formats::Matrix;

use super::definition::{Definition, check_distinct};
use crate::error::require;
use crate::{BufferId, CacheId, Feature, OpKind, Program, Result};

/// Which way values pass between the streams and one row of `width`. Below, `s` counts the streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StreamAction {
    /// `row = Σₛ sigmoid(gates[s]) * streams[s]`, with gates of `[count, width]`.
    Read,
    /// `streams[s] += 2 * sigmoid(gates[s]) * row`, with gates of `[count]`.
    Add,
    /// `streams[s] = sigmoid(root(gates[s] · streams[s] / sqrt(width))) * row`, with gates of
    /// `[count, width]`. `root` is the square root of a magnitude, with the sign kept.
    Spread,
}

/// Passes values between each token's streams and a single row, through gates.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Streams {
    /// What is computed.
    pub action: StreamAction,
    /// `[rows, count, width]`
    pub streams: BufferId,
    /// As the action says.
    pub gates: BufferId,
    /// `[rows, width]`
    pub row: BufferId,
}

impl Streams {
    /// [`StreamAction::Spread`] takes the root of a magnitude of at least this, unless it is 0.
    pub const LEAST_MATCH: f32 = 1e-6;

    /// Names the operands.
    pub fn new(action: StreamAction, [streams, gates, row]: [BufferId; 3]) -> Self {
        Self { action, streams, gates, row }
    }

    /// The factor that [`StreamAction::Spread`] makes of a dot product over `width` values.
    #[inline]
    pub fn spread_weight(product: f32, width: usize) -> f32 {
        let magnitude = (product.abs() / (width as f32).sqrt()).max(Self::LEAST_MATCH);
        Sigmoid.apply(if product == 0.0 { 0.0 } else { magnitude.sqrt().copysign(product) })
    }

    /// The number of streams and their width, in a program that has accepted the op.
    pub fn shape(&self, program: &Program) -> [usize; 2] {
        let [all, width] = [self.streams, self.row].map(|id| program.buffers()[id.0].width);
        [all / width, width]
    }
}

impl<'a> Definition<'a> for &'a Streams {
    fn kind(self) -> OpKind {
        OpKind::Streams
    }

    fn reads(self) -> Vec<BufferId> {
        match self.action {
            StreamAction::Read => vec![self.streams, self.gates],
            StreamAction::Add | StreamAction::Spread => vec![self.streams, self.gates, self.row],
        }
    }

    fn writes(self) -> Vec<BufferId> {
        match self.action {
            StreamAction::Read => vec![self.row],
            StreamAction::Add | StreamAction::Spread => vec![self.streams],
        }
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
        check_distinct([self.streams, self.gates, self.row])?;
        let (rows, all) = program.buffer(self.streams).map(|spec| (spec.rows, spec.width))?;
        let width = program.buffer(self.row)?.width;
        require!(all.is_multiple_of(width), "{all} columns are not streams of {width}");
        let gates = if self.action == StreamAction::Add { all / width } else { all };
        program.check_f32(self.streams, rows, all)?;
        program.check_f32(self.gates, rows, gates)?;
        program.check_f32(self.row, rows, width)
    }
}
