//! Conversations: from OpenAI's messages and tools to a prompt, and from a reply's text back.

mod conversation;
mod reply;
mod tools;

use kvern::Tokenizer;

pub use self::conversation::Conversation;
pub use self::reply::{Part, ReplyParser};
pub use self::tools::CallStyle;

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
const CALL: &str = "<tool_call>";
const END_CALL: &str = "</tool_call>";

/// The name of a control token that marks thinking or a call. In most vocabularies these are text.
pub fn marker(tokenizer: &Tokenizer, id: u32) -> Option<&'static str> {
    let is_it =
        |name: &&str| tokenizer.is_control(id) && name.as_bytes() == tokenizer.token_bytes(id);
    [THINK, END_THINK, CALL, END_CALL].into_iter().find(is_it)
}
