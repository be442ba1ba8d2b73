//! A program under construction, and the pieces that blocks have in common.

use std::collections::HashMap;

use kvern_formats::Norm;
use kvern_model::{FeedForward, Linear};
use kvern_ops::{BufferId, Experts, GatedProject, Normalize, Op, Program, Project, Rows, Target};

use crate::Result;
use crate::error::require;

/// What a buffer is for. Layers take turns with the same buffers, wherever the shapes agree.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Stream,
    Query,
    Key,
    Value,
    Gate,
    Decay,
    /// What a token gathers from earlier ones.
    Gathered,
    Hidden,
    /// One of several values that the next few ops use up.
    Passing(u8),
}

pub(super) struct Builder {
    pub program: Program,
    /// The rows of the ops that are now being added.
    pub rows: Rows,
    /// By role, whether it has a row for every token, and width.
    buffers: HashMap<(Role, bool, usize), BufferId>,
}

pub(super) fn target(linear: &Linear, output: BufferId) -> Target {
    Target::new(linear.matrix.clone(), output).with_bias(linear.bias.clone())
}

impl Builder {
    pub fn new(program: Program) -> Self {
        Self { program, rows: Rows::Tokens, buffers: HashMap::new() }
    }

    pub fn push(&mut self, op: impl Into<Op>) -> Result<()> {
        Ok(self.program.push(op)?)
    }

    pub fn buffer(&mut self, role: Role, width: usize) -> Result<BufferId> {
        let key = (role, self.rows == Rows::Tokens, width);
        if !self.buffers.contains_key(&key) {
            let buffer = self.program.add_buffer(self.rows, width)?;
            self.buffers.insert(key, buffer);
        }
        Ok(self.buffers[&key])
    }

    /// Adds the op that `make` gives for a new output, and returns that output.
    pub fn emit<O: Into<Op>>(
        &mut self,
        role: Role,
        width: usize,
        make: impl FnOnce(BufferId) -> O,
    ) -> Result<BufferId> {
        let output = self.buffer(role, width)?;
        self.push(make(output))?;
        Ok(output)
    }

    pub fn project(&mut self, role: Role, linear: &Linear, input: BufferId) -> Result<BufferId> {
        self.emit(role, linear.matrix.rows(), |output| {
            Project::new(input, [target(linear, output)])
        })
    }

    /// Ends a block: adds the product of `linear` and `input` to the stream, after any norm.
    pub fn add_to_stream(
        &mut self,
        linear: &Linear,
        input: BufferId,
        norm: Option<&Norm>,
        stream: BufferId,
    ) -> Result<()> {
        let Some(norm) = norm else {
            return self.push(Project::new(input, [target(linear, stream)]).accumulating());
        };
        let result = self.project(Role::Passing(0), linear, input)?;
        self.push(Normalize::new(result, norm.clone(), stream).accumulating())
    }

    pub fn feed_forward(&mut self, block: &FeedForward, stream: BufferId) -> Result<()> {
        if let Some(mixture) = &block.experts {
            require!(block.post_norm.is_none(), "a mixture of experts cannot end in a norm");
            return self.push(Experts::new(stream, block.norm.clone(), mixture.clone()));
        }
        let hidden = self.emit(Role::Hidden, block.gate.rows(), |output| {
            GatedProject::new(stream, block.gate.clone(), block.up.clone(), output)
                .with_norm(block.norm.clone())
                .with_activation(block.activation)
        })?;
        self.add_to_stream(&block.down.clone().into(), hidden, block.post_norm.as_ref(), stream)
    }
}
