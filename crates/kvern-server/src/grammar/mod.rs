//! Holds a text to a grammar, with llguidance. Grammars are in its dialect of Lark.

mod compiler;
mod cost;
mod schema;
mod shape;

pub use self::compiler::{Compiler, MAX_BYTES, Source};
pub use self::schema::{Schemas, requested_json};
