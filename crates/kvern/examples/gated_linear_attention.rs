//! Gated linear attention in another engine, with no model: one sequence, two tokens at a time.
//!
//!     cargo run --release --example gated_linear_attention

use kvern::ops::{Batch, Capacity, GatedLinearAttn, Limits, Program, Rows, Span};
use kvern::{Device, DeviceChoice};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (tokens, heads, size) = (2, 1, 64);
    let mut program = Program::new(Limits::new(tokens, 1));
    let mut buffer = || program.add_buffer(Rows::Tokens, heads * size);
    let (inputs, output) = ([buffer()?, buffer()?, buffer()?, buffer()?], buffer()?);
    let states = program.add_state(heads * size * size);
    program.push(GatedLinearAttn::new(inputs, [heads, size], states, output))?;

    let mut executor = Device::open(&DeviceChoice::Auto, None)?.backend().load(&program)?;
    executor.reserve(Capacity::default().with_states(2))?;
    // Queries, keys and values of 1, and gates of a half.
    for (input, value) in inputs.into_iter().zip([1f32, 1.0, 1.0, 0.5]) {
        executor.write(input, &value.to_le_bytes().repeat(tokens * heads * size))?;
    }
    // Each step reads one of the sequence's two states, or zeros, and writes the other.
    for (from, to, expected) in [(None, 0, 8.0), (Some(0), 1, 14.0)] {
        let mut batch = Batch::default();
        batch.push(Span::recurrent(&[0; 2], from, to))?;
        executor.run(&batch, 0..1)?;
        let mut first = [0; 4];
        executor.read(output, &mut first)?;
        let first = f32::from_le_bytes(first);
        println!("From state {from:?} to state {to}, the first output is {first}.");
        assert!((first - expected).abs() < 0.01);
    }
    Ok(())
}
