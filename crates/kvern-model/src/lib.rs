//! Turns model files into a description of the network, a tokenizer and a chat template.
//!
//! [`ModelFiles::open`] takes a GGUF file or a Hugging Face folder. Weights stay in the mapped
//! files: nothing is copied, converted or permuted, except the experts in gpt-oss's safetensors.
//! Loading is strict, so a setting or tensor that kvern would have to ignore is an [`Error`] that
//! names it.
//!
//! ```
//! use kvern_model::{Message, ModelFiles};
//!
//! let files = ModelFiles::open("../../testdata/tiny-llama/hf")?;
//! let model = files.model()?;
//! assert_eq!(model.layers.len(), 2);
//!
//! let tokenizer = files.tokenizer()?;
//! let template = files.chat_template()?.expect("this model has a template");
//! let prompt = template.encode(&tokenizer, &[Message::new("user", "Hello")], true)?;
//! assert_eq!(prompt.first().copied(), tokenizer.bos());
//! # Ok::<(), kvern_model::Error>(())
//! ```

mod blocks;
mod chat;
mod disk;
mod error;
mod facts;
mod families;
mod files;
mod gguf;
mod hf;
mod model;
mod mtp;
mod pooling;
mod rope_options;
mod sampling;
mod settings;
mod streams;
mod tensors;
mod tokenizer;

pub use blocks::{
    Attention, DeltaNet, FeedForward, LayerEmbedding, LayerInput, Linear, Mixer, ParallelExperts,
    ShortConv, TimeMix,
};
#[doc(hidden)]
pub use chat::RenderedChat;
pub use chat::{ChatTemplate, Message};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use facts::Fact;
pub use files::ModelFiles;
pub use model::{Layer, Model};
#[doc(hidden)]
pub use mtp::MtpBlock;
pub use pooling::Pooling;
pub use rope_options::{RopeOptions, RopeScaling};
#[doc(hidden)]
pub use sampling::RecommendedSampling;
#[doc(hidden)]
pub use streams::{IndexerBlock, NgramBlock, StreamGate};
#[doc(hidden)]
pub use tokenizer::InfillTokens;
pub use tokenizer::{EncodeOptions, StreamDecoder, Tokenizer, TooLong};
