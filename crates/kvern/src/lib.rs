//! A local LLM inference engine with a compressed KV cache.
//!
//! [`Chat`] is the short way from a path to streamed text, and [`Engine`] serves many requests at
//! once. Their parts give every choice: [`ModelFiles`] maps a model and [`Device`] opens what it
//! runs on. A [`Session`] joins the two: it holds sequences of tokens in a paged cache, and
//! computes their logits. A [`Generator`] turns a session into a stream of text. The crate
//! `kvern-chat` adds thinking, tools and schemas to that.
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
//! The crate's `examples` do the same for the paged `kv4` cache and for gated linear attention.

mod budget;
mod cache;
mod chat;
mod device;
mod drafts;
mod engine;
mod error;
mod fit;
mod forward;
mod generator;
mod gpus;
mod layer_types;
mod logits;
mod options;
mod placement;
mod plan;
mod rerank;
mod sampler;
mod saved;
mod scorer;
mod session;
#[cfg(test)]
mod stand_ins;
mod step;
mod support;
mod text_file;
mod vetting;

pub use kvern_formats::{self as formats, CacheType};
pub use kvern_model::{
    self as model, ChatTemplate, EncodeOptions, Message, Model, ModelFiles, Pooling, RopeOptions,
    RopeScaling, Tokenizer,
};
pub use kvern_ops::{
    self as ops, CachePlacement, DeviceInfo, DeviceKind, Fallback, MemoryUse, OpKind,
};

pub use chat::Chat;
pub use device::{Device, DeviceChoice};
#[doc(hidden)]
pub use drafts::DraftTotals;
pub use drafts::{DraftModel, DraftOptions};
pub use engine::{
    Constraint, Engine, EngineOptions, Event, Outcome, Progress, Request, RequestId, SlotInfo,
    Token, Usage,
};
pub use error::{Error, Result};
pub use fit::{FitOptions, Shortage};
pub use generator::{Generation, Generator, Stop, Summary};
pub use layer_types::LayerTypes;
pub use options::SessionOptions;
pub use placement::Placement;
#[doc(hidden)]
pub use plan::plan_with_placement;
pub use plan::{Plan, plan};
pub use rerank::Reranker;
pub use sampler::{Sampler, SamplerOptions};
pub use saved::Saved;
pub use scorer::{Comparison, Scorer, Scores};
pub use session::{Input, SequenceId, Session};
pub use support::Support;
#[doc(hidden)]
pub use text_file::decode_text;
pub use text_file::read_text_file;
