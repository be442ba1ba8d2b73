//! Assigns buffers to values, as a compiler assigns registers.
//!
//! A value is live from the op that first writes it to the last op that uses it. Values of one
//! shape share a buffer if they are never live together, so an op never writes a new value over
//! one that it reads.

use std::ops::RangeInclusive;

use kvern_ops::{BufferId, BufferSpec, Program};

/// Fewer buffers for a program that has one for each value.
pub(super) struct Assignment {
    /// The shared buffers, by id.
    pub buffers: Vec<BufferSpec>,
    /// Which of those holds each value, in the order of the values' ids.
    pub by_value: Vec<BufferId>,
}

/// `results` are read once the program has run, and so stay live to its end.
///
/// Values are taken in the order in which they begin, and each gets any buffer of its shape that
/// is free. That needs only as many buffers of a shape as there are values live at once.
pub(super) fn assign_buffers(program: &Program, results: &[BufferId]) -> Assignment {
    let live_ranges = live_ranges(program, results);
    let mut values = Vec::from_iter(0..live_ranges.len());
    values.sort_by_key(|&value| live_ranges[value].start());

    let mut buffers = Vec::new();
    // By buffer: the last op that uses its latest value.
    let mut last_uses = Vec::new();
    let mut by_value = vec![BufferId(0); values.len()];
    for value in values {
        let spec = program.buffers()[value];
        let live = &live_ranges[value];
        let is_free =
            |&buffer: &usize| buffers[buffer] == spec && last_uses[buffer] < *live.start();
        let buffer = (0..buffers.len()).find(is_free).unwrap_or_else(|| {
            buffers.push(spec);
            last_uses.push(0);
            buffers.len() - 1
        });
        last_uses[buffer] = *live.end();
        by_value[value] = BufferId(buffer);
    }
    Assignment { buffers, by_value }
}

/// By value: the indices of the ops during which it must be kept.
fn live_ranges(program: &Program, results: &[BufferId]) -> Vec<RangeInclusive<usize>> {
    let mut first_writes = vec![None; program.buffers().len()];
    let mut last_uses = vec![0; program.buffers().len()];
    for (index, op) in program.ops().iter().enumerate() {
        for BufferId(value) in op.reads() {
            // Its buffer would hold whatever was there before.
            assert!(
                first_writes[value].is_some(),
                "op {index} reads a value that none has written"
            );
            last_uses[value] = index;
        }
        for BufferId(value) in op.writes() {
            first_writes[value].get_or_insert(index);
            last_uses[value] = index;
        }
    }
    for &BufferId(value) in results {
        last_uses[value] = program.ops().len();
    }
    let ranges = first_writes.into_iter().zip(last_uses);
    ranges.map(|(first, last)| first.expect("some op writes each value")..=last).collect()
}

#[cfg(test)]
mod tests {
    use kvern_formats::{Activation, Matrix, WeightType};
    use kvern_ops::{Columns, Elementwise, Embed, Limits, Op, Rows};

    use super::*;

    const WIDTH: usize = 4;

    /// Writes programs in which each op makes one value.
    struct Values(Program);

    impl Values {
        fn new() -> Self {
            Self(Program::new(Limits::new(2, 2)))
        }

        fn emit<O: Into<Op>>(
            &mut self,
            rows: Rows,
            width: usize,
            make: impl FnOnce(BufferId) -> O,
        ) -> BufferId {
            let output = self.0.add_buffer(rows, width).unwrap();
            self.0.push(make(output)).unwrap();
            output
        }

        fn source(&mut self) -> BufferId {
            let table = Matrix::new(WeightType::F32, 1, WIDTH, vec![0; 4 * WIDTH].into()).unwrap();
            self.emit(Rows::Tokens, WIDTH, |output| Embed::new(table, output))
        }

        fn copy(&mut self, input: BufferId) -> BufferId {
            self.emit(Rows::Tokens, WIDTH, |output| {
                Elementwise::new(input, Activation::Identity, output)
            })
        }

        fn assigned(&self, results: &[BufferId]) -> Vec<usize> {
            assign_buffers(&self.0, results).by_value.iter().map(|buffer| buffer.0).collect()
        }
    }

    #[test]
    fn a_chain_takes_turns_with_two_buffers_unless_a_value_is_needed_later() {
        let mut values = Values::new();
        let first = values.source();
        let second = values.copy(first);
        let third = values.copy(second);
        values.copy(third);
        assert_eq!(values.assigned(&[]), [0, 1, 0, 1]);
        assert_eq!(values.assigned(&[second]), [0, 1, 0, 2]);

        values.copy(first);
        assert_eq!(values.assigned(&[]), [0, 1, 2, 1, 1]);
    }

    #[test]
    fn only_values_of_one_shape_share_a_buffer() {
        let mut values = Values::new();
        let first = values.source();
        let input = values.copy(first);
        values.emit(Rows::Tokens, 2, |output| {
            Elementwise::new(input, Activation::Identity, output).with_columns(Columns::range(0, 2))
        });
        values.emit(Rows::Outputs, WIDTH, |output| Op::SelectRows { input, output });
        values.copy(input);
        assert_eq!(values.assigned(&[]), [0, 1, 2, 3, 0]);
    }

    #[test]
    #[should_panic = "op 0 reads a value that none has written"]
    fn a_value_that_is_read_before_it_is_written_is_a_bug() {
        let mut values = Values::new();
        let unwritten = values.0.add_buffer(Rows::Tokens, WIDTH).unwrap();
        values.copy(unwritten);
        values.assigned(&[]);
    }
}
