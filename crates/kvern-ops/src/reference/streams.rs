//! Gates between several residual streams and one row.

use kvern_formats::Activation::Sigmoid;

use super::{Step, dot};
use crate::{StreamAction, Streams};

impl Step<'_> {
    pub(super) fn streams(&mut self, op: &Streams) {
        let [_, width] = op.shape(self.program);
        let (mut streams, mut rows) = (self.load(op.streams), self.load(op.row));
        for ((streams, row), gates) in streams.iter_mut().zip(&mut rows).zip(self.load(op.gates)) {
            if op.action == StreamAction::Read {
                row.fill(0.0);
            }
            for (index, stream) in streams.chunks_mut(width).enumerate() {
                match op.action {
                    StreamAction::Read => {
                        let terms = stream.iter().zip(&gates[index * width..]);
                        for (sum, (value, &gate)) in row.iter_mut().zip(terms) {
                            *sum += Sigmoid.apply(gate) * value;
                        }
                    }
                    StreamAction::Add => {
                        let weight = 2.0 * Sigmoid.apply(gates[index]);
                        stream
                            .iter_mut()
                            .zip(&*row)
                            .for_each(|(sum, value)| *sum += weight * value);
                    }
                    StreamAction::Spread => {
                        let product = dot(stream, &gates[index * width..]) as f32;
                        let weight = Streams::spread_weight(product, width);
                        stream.iter_mut().zip(&*row).for_each(|(to, value)| *to = weight * value);
                    }
                }
            }
        }
        self.store(op.streams, streams);
        self.store(op.row, rows);
    }
}
