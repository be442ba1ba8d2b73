//! A program under construction, and the pieces that blocks have in common.

use kvern_formats::Norm;
use kvern_model::Linear;
use kvern_ops::{
    BufferId, Limits, Normalize, Op, Program, Project, Rows, StreamAction, Streams, Target,
};

use super::liveness::Assignment;
use crate::Result;
use crate::error::require;

/// Blocks ask for a new value for each result, and never say where it lies. A program is built
/// twice: first with a buffer for each value, and then with those that [`super::liveness`] assigns.
pub(super) struct Builder {
    pub program: Program,
    /// The rows of the ops that are now being added.
    pub rows: Rows,
    /// In the second build, the buffers of the values that are still to come.
    assigned: Option<std::vec::IntoIter<BufferId>>,
}

/// Where a block reads its input, and where its result goes.
#[derive(Clone, Copy)]
pub(super) struct Residual {
    pub input: BufferId,
    /// Several residual streams, and the gates by which the result joins each. Without them, the result
    /// is added to the input.
    pub streams: Option<[BufferId; 2]>,
}

impl From<BufferId> for Residual {
    fn from(stream: BufferId) -> Self {
        Self { input: stream, streams: None }
    }
}

pub(super) fn target(linear: &Linear, output: BufferId) -> Target {
    Target::new(linear.matrix.clone(), output).with_bias(linear.bias.clone())
}

impl Builder {
    /// Gives each value a buffer of its own.
    pub fn with_own_buffers(limits: Limits) -> Self {
        Self { program: Program::new(limits), rows: Rows::Tokens, assigned: None }
    }

    /// Must be given the same blocks as the program from which the assignment was made.
    pub fn with_shared_buffers(limits: Limits, assignment: Assignment) -> Result<Self> {
        let mut program = Program::new(limits);
        for spec in assignment.buffers {
            program.add_typed_buffer(spec.rows, spec.width, spec.ty)?;
        }
        Ok(Self { program, rows: Rows::Tokens, assigned: Some(assignment.by_value.into_iter()) })
    }

    pub fn push(&mut self, op: impl Into<Op>) -> Result<()> {
        Ok(self.program.push(op)?)
    }

    /// The buffer for a new value, which an op must write before any reads it.
    pub fn value(&mut self, width: usize) -> Result<BufferId> {
        Ok(match &mut self.assigned {
            None => self.program.add_buffer(self.rows, width)?,
            Some(buffers) => buffers.next().expect("both builds have the same values"),
        })
    }

    /// Adds the op that `make` gives for a new output, and returns that output.
    pub fn emit<O: Into<Op>>(
        &mut self,
        width: usize,
        make: impl FnOnce(BufferId) -> O,
    ) -> Result<BufferId> {
        let output = self.value(width)?;
        self.push(make(output))?;
        Ok(output)
    }

    pub fn project(&mut self, linear: &Linear, input: BufferId) -> Result<BufferId> {
        self.emit(linear.matrix.rows(), |output| Project::new(input, [target(linear, output)]))
    }

    /// Ends a block: adds the product of `linear` and `input` to the stream, after any norm.
    pub fn add_to_stream(
        &mut self,
        linear: &Linear,
        input: BufferId,
        norm: Option<&Norm>,
        residual: impl Into<Residual>,
    ) -> Result<()> {
        let Residual { input: stream, streams } = residual.into();
        if let Some([streams, gates]) = streams {
            require!(norm.is_none(), "a block among several streams cannot end in a norm");
            let result = self.project(linear, input)?;
            return self.push(Streams::new(StreamAction::Add, [streams, gates, result]));
        }
        let Some(norm) = norm else {
            return self.push(Project::new(input, [target(linear, stream)]).accumulating());
        };
        let result = self.project(linear, input)?;
        self.push(Normalize::new(result, norm.clone(), stream).accumulating())
    }
}
