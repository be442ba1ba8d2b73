//! Serves a [`kvern::Engine`] over HTTP, with llama-server's, OpenAI's and Anthropic's routes and a chat page.
//!
//! One thread owns the engine, one moves bytes, and a few parse requests and compile grammars.
//! `docs/server.md` describes the routes. Each request is logged through `tracing`, from the thread
//! that moves the bytes, so a subscriber should not block.
//!
//! ```no_run
//! use kvern::{Device, DeviceChoice, Engine, ModelFiles};
//! use kvern_server::{Server, ServerOptions};
//!
//! let listener = std::net::TcpListener::bind("127.0.0.1:8080")?;
//! let files = ModelFiles::open("model.gguf")?;
//! let model = files.model()?;
//! let tokenizer = files.tokenizer()?;
//! let device = Device::open(&DeviceChoice::Auto, None)?;
//! let engine =
//!     Engine::new(&model, tokenizer.clone(), &device, &Default::default(), &Default::default())?;
//! Server::new(listener, engine, &files, &model, tokenizer, ServerOptions::default())?.run()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod access;
mod app;
mod body;
mod conversation;
mod error;
mod field;
mod grammar;
mod job;
mod listen;
mod log;
mod memory;
mod options;
mod output;
mod prompt;
mod report;
mod respond;
mod routes;
mod sampling;
mod server;
mod settings;
mod tokens;
mod worker;

pub use crate::options::ServerOptions;
pub use crate::server::Server;
