//! A local LLM inference engine with a compressed KV cache.
//!
//! [`ModelFiles`] maps a model and [`Device`] opens what it runs on. A [`Session`] joins the two:
//! it holds sequences of tokens in a paged cache, and computes their logits. A [`Generator`] turns
//! a session into a stream of text.
//!
//! ```
//! use kvern::{Device, DeviceChoice, Generator, Message, ModelFiles};
//! use kvern::{Sampler, SamplerOptions, Session, SessionOptions};
//!
//! let files = ModelFiles::open("../../testdata/tiny-llama/hf")?;
//! let device = Device::open(&DeviceChoice::Auto, None)?;
//! let session = Session::new(&files.model()?, &device, &SessionOptions::default())?;
//!
//! let tokenizer = files.tokenizer()?;
//! let template = files.chat_template()?.expect("this is a chat model");
//! let prompt = template.encode(&tokenizer, &[Message::new("user", "Hello")], true)?;
//!
//! let mut generator = Generator::new(session, tokenizer, Sampler::new(SamplerOptions::default())?)?;
//! let mut reply = generator.reply(&prompt, Some(16))?;
//! while let Some(text) = reply.next_text()? {
//!     print!("{text}");
//! }
//! assert!(reply.summary().generated_tokens <= 16);
//! # Ok::<(), kvern::Error>(())
//! ```
//!
//! Another engine can use the codecs and kernels without the models: [`formats`] encodes and
//! decodes rows, and [`Device::backend`] runs any program of [`ops`]. This one encodes two rows
//! on the device, into rows 5 and 2 of a `tbq4_0` buffer:
//!
//! ```
//! use kvern::ops::{Batch, Limits, Op, Program, Rows};
//! use kvern::{CacheType, Device, DeviceChoice};
//!
//! let mut program = Program::new(Limits::new(1, 1));
//! let source = program.add_buffer(Rows::Fixed(2), 32)?;
//! let target = program.add_typed_buffer(Rows::Fixed(8), 32, CacheType::Tbq4_0)?;
//! program.push(Op::SetRows { source, target })?;
//!
//! let mut executor = Device::open(&DeviceChoice::Auto, None)?.backend().load(&program)?;
//! executor.write(source, &1f32.to_le_bytes().repeat(64))?;
//! let mut batch = Batch::default();
//! batch.set_row_indices(&[5, 2])?;
//! executor.run(&batch, 0..1)?;
//!
//! let (mut bytes, mut row) = ([0; 8 * 18], [0.0; 32]);
//! executor.read(target, &mut bytes)?;
//! CacheType::Tbq4_0.decode_row(&bytes[5 * 18..6 * 18], &mut row, false)?;
//! assert!((row.iter().sum::<f32>() / 32.0 - 1.0).abs() < 0.1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! And this one takes a sequence through [gated linear attention](ops::GatedLinearAttn), two tokens
//! at a time. Each step reads one of the sequence's two states, and writes the other:
//!
//! ```
//! use kvern::ops::{Batch, Capacity, GatedLinearAttn, Limits, Program, Rows, Span};
//! use kvern::{Device, DeviceChoice};
//!
//! let (tokens, heads, size) = (2, 1, 64);
//! let mut program = Program::new(Limits::new(tokens, 1));
//! let mut buffer = || program.add_buffer(Rows::Tokens, heads * size);
//! let (inputs, output) = ([buffer()?, buffer()?, buffer()?, buffer()?], buffer()?);
//! let states = program.add_state(heads * size * size);
//! program.push(GatedLinearAttn::new(inputs, [heads, size], states, output))?;
//!
//! let mut executor = Device::open(&DeviceChoice::Auto, None)?.backend().load(&program)?;
//! executor.reserve(Capacity::default().with_states(2))?;
//! // Queries, keys and values of 1, and gates of a half.
//! for (input, value) in inputs.into_iter().zip([1f32, 1.0, 1.0, 0.5]) {
//!     executor.write(input, &value.to_le_bytes().repeat(tokens * heads * size))?;
//! }
//! for (from, to, expected) in [(None, 0, 8.0), (Some(0), 1, 14.0)] {
//!     let mut batch = Batch::default();
//!     batch.push(Span::recurrent(&[0; 2], from, to))?;
//!     executor.run(&batch, 0..1)?;
//!     let mut first = [0; 4];
//!     executor.read(output, &mut first)?;
//!     assert!((f32::from_le_bytes(first) - expected).abs() < 0.01);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod budget;
mod device;
mod engine;
mod error;
mod fit;
mod forward;
mod generator;
mod options;
mod placement;
mod plan;
mod pool;
mod retention;
mod sampler;
mod saved;
mod scorer;
mod sequence;
mod session;
mod support;
mod text_file;
mod transfer;

pub use kvern_formats::{self as formats, CacheType};
pub use kvern_model::{
    self as model, ChatTemplate, EncodeOptions, Message, Model, ModelFiles, Tokenizer,
};
pub use kvern_ops::{
    self as ops, CachePlacement, DeviceInfo, DeviceKind, Fallback, MemoryUse, OpKind,
};

pub use device::{Device, DeviceChoice};
pub use engine::{
    Constraint, Engine, EngineOptions, Event, Outcome, Request, RequestId, SlotInfo, Token, Usage,
};
pub use error::{Error, Result};
pub use fit::Shortage;
pub use generator::{Generation, Generator, Stop, Summary};
pub use options::SessionOptions;
pub use placement::Placement;
pub use plan::{Plan, plan};
pub use sampler::{Sampler, SamplerOptions};
pub use saved::Saved;
pub use scorer::{Comparison, Scorer, Scores};
pub use session::{Input, SequenceId, Session};
pub use support::Support;
pub use text_file::read_text_file;
