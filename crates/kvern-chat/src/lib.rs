//! From a conversation to a prompt, and from the model's tokens back to thinking, text and tool calls.
//!
//! A [`ChatRequest`] says what is wanted, in no API's terms. A model's [`ChatFormat`] turns it into
//! a [`Prompt`], with a [`ReplyParser`] for what follows and a [`Guide`] that holds the reply to its
//! schemas. [`ChatFormat::answer`] runs all that on a generator, and the server on an engine.
//!
//! ```
//! use kvern_chat::{ChatFormat, ChatRequest, Reply, Tool};
//! use kvern::{Message, ModelFiles};
//!
//! let files = ModelFiles::open("../../testdata/tiny-llama/hf")?;
//! let format = ChatFormat::of(&files, &files.tokenizer()?)?;
//! let mut request = ChatRequest::new(vec![Message::new("user", "What time is it?")]);
//! request.tools.push(Tool::new("clock", "Tells the time.", Default::default()));
//!
//! let prompt = format.prompt(&request)?;
//! assert!(prompt.text().contains("Tells the time."));
//! let parts = prompt.parser().finish(r#"<tool_call>{"name": "clock", "arguments": {}}</tool_call>"#);
//! assert_eq!(Reply::from_iter(parts).calls[0].name, "clock");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod answer;
mod dialect;
mod error;
mod format;
mod grammar;
mod guide;
#[doc(hidden)]
pub mod json;
mod parser;
mod prompt;
mod reply;
mod request;
mod tools;

pub use crate::answer::Answer;
pub use crate::error::{Error, Result};
pub use crate::format::ChatFormat;
pub use crate::grammar::{Compiler, Rules};
pub use crate::guide::Guide;
pub use crate::parser::ReplyParser;
pub use crate::prompt::Prompt;
pub use crate::reply::{Part, Reply, ToolCall};
pub use crate::request::{ChatRequest, Grammar, NextTurn, Tool, ToolChoice};
