//! Takes a layer's mixture of experts from the tensors. Each expert's matrices are slices of the
//! file, wherever its layout allows that.

pub(super) mod interleaved;
pub(super) mod names;
mod shape;

use kvern_formats::{Matrix, MatrixStack, Mixture, Router, SharedExpert};

use self::names::Layout;
pub(super) use self::shape::ExpertShape;
use super::loader::Loader;
use crate::error::{Error, Result};

impl Loader {
    pub(super) fn mixture(&mut self, shape: ExpertShape) -> Result<Mixture> {
        let router = self.router(shape)?;
        let layouts = shape.names.routed;
        let is_present =
            |layout: &&Layout| self.tensors.contains(&self.in_layer(&layout.first_name()));
        let layout = layouts.iter().find(is_present).unwrap_or(&layouts[0]);
        let stacks = self.stacks(layout, shape.count, shape.hidden)?;
        let mut mixture = Mixture::new(router, stacks);
        if let Some(hidden) = shape.shared_hidden {
            mixture.shared = Some(self.shared_expert(shape, hidden)?);
        }
        Ok(mixture)
    }

    pub(super) fn router(&mut self, shape: ExpertShape) -> Result<Router> {
        let mut names = shape.names.routers.iter().map(|name| self.in_layer(name));
        let name = names.find(|name| self.tensors.contains(name));
        let name = name.unwrap_or_else(|| self.in_layer(shape.names.routers[0]));
        Ok(Router::new(self.tensors.matrix(&name, shape.count, self.shape.width)?, shape.used))
    }

    fn shared_expert(&mut self, shape: ExpertShape, hidden: usize) -> Result<SharedExpert> {
        let stacks = self.stacks(&shape.names.shared, 1, hidden)?;
        let mut shared = SharedExpert::new(stacks.map(|stack| stack.matrices()[0].clone()));
        if shape.is_shared_gated {
            let name = self.in_layer(shape.names.shared_router);
            shared.router = Some(self.tensors.matrix(&name, 1, self.shape.width)?);
        }
        Ok(shared)
    }

    /// The gate, up and down matrices of `count` experts.
    fn stacks(&mut self, layout: &Layout, count: usize, hidden: usize) -> Result<[MatrixStack; 3]> {
        let width = self.shape.width;
        Ok(match *layout {
            Layout::Stacked([gate, up, down]) => [
                self.stacked(gate, [count, hidden, width])?,
                self.stacked(up, [count, hidden, width])?,
                self.stacked(down, [count, width, hidden])?,
            ],
            Layout::Fused([gate_up, down]) => {
                let both = self.stacked(gate_up, [count, 2 * hidden, width])?;
                let half = |first: usize| {
                    let halves =
                        both.matrices().iter().filter_map(|both| both.slice(first..first + hidden));
                    self.stack(gate_up, halves.collect())
                };
                [half(0)?, half(hidden)?, self.stacked(down, [count, width, hidden])?]
            }
            Layout::Separate([gate, up, down]) => [
                self.separate(gate, [count, hidden, width])?,
                self.separate(up, [count, hidden, width])?,
                self.separate(down, [count, width, hidden])?,
            ],
        })
    }

    fn stacked(&mut self, name: &str, shape: [usize; 3]) -> Result<MatrixStack> {
        let matrices = self.tensors.matrices(&self.in_layer(name), shape)?;
        self.stack(name, matrices)
    }

    fn separate(&mut self, pattern: &str, [count, rows, cols]: [usize; 3]) -> Result<MatrixStack> {
        let matrices = (0..count).map(|expert| {
            let name = self.in_layer(&pattern.replace('#', &expert.to_string()));
            self.tensors.matrix(&name, rows, cols)
        });
        let matrices = matrices.collect::<Result<_>>()?;
        self.stack(pattern, matrices)
    }

    /// Fails, naming the tensors, unless the matrices are all of one type.
    fn stack(&self, name: &str, matrices: Vec<Matrix>) -> Result<MatrixStack> {
        MatrixStack::new(matrices).map_err(|error| self.tensor_error(name, error))
    }

    /// Blames the tensor `name` of the layer in hand.
    pub(super) fn tensor_error(&self, name: &str, error: kvern_formats::Error) -> Error {
        Error::invalid(self.tensors.path(), format!("tensor {}: {error}", self.in_layer(name)))
    }
}
